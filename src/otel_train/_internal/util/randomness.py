"""Tells a key or a token from a name that a person chose, by its look alone."""

from __future__ import annotations

import itertools
import re

SHORTEST_TOKEN = 12

# The patterns are compiled when they are first used, since every process imports this module.
_ISSUED = (
    r"(?<![A-Za-z0-9])(hf|sk|[sr]k_live|[sr]k_test|gh[pousr]|github_pat|glpat|xox[a-z]|pypi|npm|gsk|r8|nvapi|ya29)[_.-]"
    r"[\w-]*?([A-Za-z0-9]{16}|[A-Z][a-z]*\d|\d{6})|(AKIA|ASIA)[A-Z0-9]{12}|AIza[\w-]{20}|eyJ[\w-]{10}"
)
_UUID = r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_SEGMENT = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+"
_READABLE_SEGMENT = r"(?=.*[AEIOUaeiouy])[A-Z]?[a-z]{2,}(?<=...)|[0-9]{4,}"
_LONGEST_WORD, _LONGEST_NUMBER = 19, 15
# Each letter, and those that often follow it in the words of Python's own library. They are 4 pairs in 10.
_FOLLOWERS = (
    "abcdgiklmnprstuvwxy baeijlorsuy cacehiklmorstu dadeilorsu eabcdefgilmnopqrstvwxy faefilorstu gaehilnorsu haeiort "
    "iabcdefglmnoprstvxz keis ladeilopstuy mabeimopsu nacdefgiklnopstuv oabcdfgiklmnoprstuvw paehiloprstuy qu "
    "racdefgiklmnoprstuy sacehiklmopstuy tacdefhilmoprstuy uabcefgilmnprst vaei waeinor xceipt ynpst ze"
)
_PAIRS = frozenset((each[0], follower) for each in _FOLLOWERS.split() for follower in each[1:])
_SETTING = r"(?i)[mg]?bs|bsz|lr|wd|ep|it|dp|tp|pp|ga|nl|nh|hs|wu|fp|bf|gpus?|seq|ctx|dim|img|res|seed|fold|run|exp|rank"
_JARGON = (
    r"(?i)[kmb]?(res|u)?net|vit?|gpt|llama|qwen|lo|ra|conv|img|mlp|rms|moe|llm|cnn|rnn|lstm|attn|ckpt|imagenet|cifar"
)


def is_issued_token(part: str) -> bool:
    """It begins as one of a known service's tokens does, and goes on at random."""
    return bool(re.search(_ISSUED, part)) and any(map(_is_random, re.findall(r"[A-Za-z0-9]+", part)))


def may_be_a_token(part: str) -> bool:
    if len(part) < SHORTEST_TOKEN:
        return False
    if re.search(_ISSUED, part) or re.search(_UUID, part) or any(map(_is_random, re.findall(r"[A-Za-z0-9]+", part))):
        return True
    return len(part) >= 20 and is_base64(part)  # the URL-safe kind has dashes and underscores among its characters


def is_base64(text: str) -> bool:
    """By how often a lower-case letter comes before a capital: about one time in six, and far less in any name."""
    changes, segments = len(re.findall(r"[a-z][A-Z]", text)), re.findall(_SEGMENT, text)
    return changes >= max(3, len(text) / 15) and _readable_share(segments) < 0.6 and not _is_made_of_words(segments)


def _is_random(run: str) -> bool:
    if len(run) < SHORTEST_TOKEN:
        return False
    segments = re.findall(_SEGMENT, run)
    if any(len(each) > _LONGEST_NUMBER and each.isdigit() for each in segments):
        return True
    if re.fullmatch(r"[0-9a-f]{16,}|[0-9A-F]{16,}", run):
        return True
    if _is_made_of_words(segments) or _is_made_of_settings(segments):
        return False
    # So long a name would have capitals or underscores between its words.
    if any(len(each) > _LONGEST_WORD for each in segments) or re.fullmatch(r"[0-9a-z]{24,}|[0-9A-Z]{24,}", run):
        return True
    if len(run) > _LONGEST_WORD:
        return len(run) / len(segments) < 3.5 or (len(segments) >= 3 and _readable_share(segments) < 0.75)
    return len(segments) >= 4 and _readable_share(segments) < 0.5


def _is_made_of_words(segments: list[str]) -> bool:
    """As `UNet2DConditionModel` is. A long word is more telling than two short ones."""
    words = [each for each in segments if _is_a_word(each)]
    return sum(len(each) - 1 for each in words) >= max(5, 0.3 * sum(map(len, segments)))


def _is_made_of_settings(segments: list[str]) -> bool:
    """As `bs32lr3e4ep10` is."""
    names = [each for each in segments if len(each) > 1 and not each.isdigit()]
    known = [each for each in names if re.fullmatch(_SETTING, each) or _is_a_word(each, shortest=4)]
    return 0 < len(known) == len(names) and len(segments) < 8 + 3 * len(known)


def _is_a_word(segment: str, shortest: int = 3) -> bool:
    if re.fullmatch(_JARGON, segment):
        return True
    is_cased = shortest <= len(segment) <= _LONGEST_WORD and segment[1:].islower()
    return (
        is_cased and bool(re.search("(?i)[aeiouy]", segment)) and _PAIRS.issuperset(itertools.pairwise(segment.lower()))
    )


def _readable_share(segments: list[str]) -> float:
    return sum(len(each) for each in segments if re.fullmatch(_READABLE_SEGMENT, each)) / sum(map(len, segments))
