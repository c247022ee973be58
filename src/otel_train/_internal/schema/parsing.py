"""Values as people type them. Each parser takes text or a Python value, and raises ValueError or TypeError."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable
from typing import NamedTuple

# The patterns are compiled when they are first used, since every process imports this module.
_NUMBER = r"\+?(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?"
_GROUPED = r"[1-9][0-9]{0,2}([, ])[0-9]{3}(?:\1[0-9]{3})*(?![0-9,])"
_SCALED = rf"({_NUMBER}) ?([kmbgtp]?)"
_SCALES = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12, "p": 15}
_TIMED = rf"({_NUMBER}) ?([a-z]*) ?"
_CLOCK = r"(?:([0-9]{1,4})-)?([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])"  # perhaps with days, as in Slurm
_SECONDS = {
    **dict.fromkeys(["ms", "msec"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
}
_SWITCH = {
    **dict.fromkeys(["true", "on", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "off", "no", "n", "0", "none"], False),
}
_TRIGGERS = {
    **dict.fromkeys(["slow", "auto"], "slow"),
    **dict.fromkeys(["signal", "sigurg", "urg"], "SIGURG"),
    **{f"{prefix}usr{number}": f"SIGUSR{number}" for prefix in ("", "sig") for number in (1, 2)},
}
_QUOTES = "\"'\u2018\u2019\u201c\u201d"


def unquoted(typed: str) -> str:
    """The quotes of `"a" vs "b"` are not around it, and stay."""
    typed = typed.strip()
    while len(typed) >= 2 and typed[0] in _QUOTES and typed[-1] in _QUOTES:
        if {typed[0], typed[-1]} & set(typed.strip(f"{_QUOTES} ")):
            break
        typed = typed[1:-1].strip()
    return typed


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    if not unquoted(value):
        raise ValueError
    return unquoted(value)


def folder(value: object) -> str:
    typed = os.fsdecode(value) if isinstance(value, os.PathLike) else text(value)
    if "\0" in typed:
        raise ValueError
    nowhere = isinstance(value, str) and _SWITCH.get(typed.lower()) is False
    return "none" if nowhere else os.path.expanduser(os.path.join(".", typed) if typed == "none" else typed)


def web_address(value: object) -> str:
    typed = text(value).strip("<>")
    if not re.fullmatch(r"https?://[^\s/?#]+[!-~]*", typed, re.IGNORECASE):
        raise ValueError
    return typed


def base_address(value: object) -> str:
    """One that a path can be added to, and that is harmless in YAML and in a template."""
    typed = web_address(value).rstrip("/")
    if not re.fullmatch(r"[\w.:/%~\[\]-]*[\w\]]", typed, re.ASCII):
        raise ValueError
    return typed


def or_off(parse: Callable[[object], object]) -> Callable[[object], object]:
    """For a feature that is off by default, which people also say by `off`, `none` or 0."""
    return lambda value: None if _SWITCH.get(unquoted(str(value)).lower()) is False else parse(value)


def _folded(value: object) -> str:
    return " ".join(text(value).lower().split())


def _real(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError
    if not 0 <= float(value) < math.inf:
        raise ValueError
    return float(value)


def _scaled(typed: str) -> float:
    if grouped := re.match(_GROUPED, typed):
        typed = grouped[0].replace(grouped[1], "") + typed[grouped.end() :]
    if not (match := re.fullmatch(_SCALED, typed)):
        raise ValueError
    digits, _, exponent = match[1].partition("e")
    return _real(float(f"{digits}e{int(exponent or 0) + _SCALES[match[2]]}"))  # a product would be rounded twice


def whole_number(value: object) -> int:
    if isinstance(value, str):
        typed = _folded(value)
        if re.fullmatch(r"[0-9]{1,3}\.000", typed):  # twenty, or twenty thousand?
            raise ValueError
        value = _scaled(typed)
    number = _real(value)
    if number != int(number) or number >= 2**62:
        raise ValueError
    return int(number)


def count(value: object) -> int:
    if (number := whole_number(value)) == 0:
        raise ValueError
    return number


def flops(value: object) -> float:
    if isinstance(value, str):
        value = _scaled(re.sub(r" ?flops?(/s)?$", "", _folded(value)))
    if (number := _real(value)) == 0:
        raise ValueError
    return number


def peak_flops(value: object) -> float:
    # A bare 312 is a figure in TFLOP/s with its unit left off, and would give an absurd MFU.
    if (number := flops(value)) < 1e6:
        raise ValueError
    return number


def _decimal(typed: str) -> float:
    # A comma before one or two digits can only be a decimal one.
    typed = re.sub(r"^([0-9]+),([0-9]{1,2})$", r"\1.\2", typed)
    if not re.fullmatch(_NUMBER, typed):
        raise ValueError
    return float(typed)


def price(value: object) -> float:
    if isinstance(value, str):
        value = _decimal(re.sub(r"^\$ ?| ?(/ ?|per )(h|hr|hour)$", "", _folded(value)))
    return _real(value)


def percentage(value: object) -> float:
    """As a share: 5 and 5% are 0.05."""
    return _real(_decimal(_folded(value).removesuffix("%").strip())) / 100


def currency(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z]{2,16}", name := text(value)):
        raise ValueError
    return name.upper()


def duration(value: object) -> float:
    if not isinstance(value, str):
        return _real(value)
    typed = _folded(value)
    if re.fullmatch(_NUMBER, typed):
        return _real(float(typed))
    if clock := re.fullmatch(_CLOCK, typed):
        return float(
            sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86_400, 3600, 60, 1), strict=True))
        )
    parts = re.findall(_TIMED, typed)
    if re.sub(_TIMED, "", typed) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError
    return _real(sum(float(number) * _SECONDS[unit] for number, unit in parts))


def positive_duration(value: object) -> float:
    if (seconds := duration(value)) == 0:
        raise ValueError
    return seconds


def positive_number(value: object) -> float:
    if isinstance(value, str):
        value = _decimal(_folded(value))
    if (number := _real(value)) == 0:
        raise ValueError
    return number


def count_within(lowest: int, highest: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not lowest <= (number := whole_number(value)) <= highest:
            raise ValueError
        return number

    return parse


def _unbracketed(typed: str) -> str:
    """A list as Python, JSON or YAML writes it. The brackets of the pattern `[ab]_loss` stay."""
    inside = typed[:1] + typed[-1:] in ("[]", "()", "{}") and not re.match(r"[^\[({]*[\])}]", typed[1:-1])
    return typed[1:-1] if inside else typed


def names(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        words = (word.strip(_QUOTES) for word in re.split(r"[,;\s]", _unbracketed(text(value))))
        return tuple(filter(None, words))
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError
    return tuple(map(text, value))


def _items(value: object) -> list[str]:
    if isinstance(value, list | tuple | set | frozenset):
        return [part for item in value for part in _items(item)]
    if isinstance(value, range):
        return [f"{value[0]}-{value[-1]}"] if value and value.step == 1 else _items(list(value[:1000]))
    typed = _unbracketed(_folded(value)) if isinstance(value, str) else str(whole_number(value))
    if re.search(r"[0-9],0[0-9]", typed):  # 1,000 is not two steps
        raise ValueError
    return [part for part in re.split("[,; ]+", re.sub(" ?(?:[-\u2013]|\\.\\.) ?", "-", typed)) if part]


def profile_triggers(value: object) -> tuple[str, ...]:
    """Each spelt one way: 100, 100-104, slow, or a signal's name."""
    triggers = []
    for item in [] if value is False else _items(value):
        if item in _TRIGGERS:
            triggers.append(_TRIGGERS[item])
        elif _SWITCH.get(item) is not False:
            ends = [count(end) for end in item.split("-")]
            if len(ends) > 2 or ends[0] > ends[-1]:
                raise ValueError
            triggers.append("-".join(map(str, ends)))
    return tuple(triggers)


def doubt_about_steps(value: object) -> str | None:
    found = re.search(r"(?<![0-9-])[1-9][0-9]{0,2}[, ][0-9]{3}(?![0-9-])", value) if isinstance(value, str) else None
    if found is None:
        return None
    first, second = re.split("[, ]", found[0])
    return (
        f"{found[0]} is taken as steps {first} and {second}; "
        f"write {first}{second} if it is one step, or '{first}, {second}' if it is two"
    )


def ranks(value: object) -> tuple[str, ...]:
    items = _items(list(value) if isinstance(value, range) else value)
    return tuple(item if item == "all" else str(whole_number(item)) for item in items)


def switch(value: object) -> bool:
    if isinstance(value, numbers.Integral):
        value = str(int(value))
    if (state := _SWITCH.get(_folded(value))) is None:
        raise ValueError
    return state


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := _folded(value)) not in choices:
            raise ValueError
        return choice

    return parse


def ordinal_or(*words: str) -> Callable[[object], int | str]:
    """A number from 1, or one of the words."""
    return lambda value: count_within(1, 10**6)(value) if re.search(r"\d", str(value)) else one_of(*words)(value)


def some_of(*choices: str) -> Callable[[object], tuple[str, ...]]:
    def parse(value: object) -> tuple[str, ...]:
        typed = {_folded(each).replace("-", "_") for each in names(value)} - {"none"}
        if not typed <= {*choices, "all"}:
            raise ValueError
        return tuple(each for each in choices if each in typed or "all" in typed)

    return parse


def any_number(value: object) -> float:
    typed = _folded(value).replace("\u2212", "-")
    return -_scaled(typed[1:]) if typed.startswith("-") else _scaled(typed)


class Condition(NamedTuple):
    name: str
    sign: str
    value: str


def condition(value: object) -> Condition:
    if not (match := re.fullmatch(r"([^=!<>]+)(==?|!=|<=?|>=?)(.*)", text(value), re.DOTALL)):
        raise ValueError
    return Condition(match[1].strip(), match[2].replace("==", "="), unquoted(match[3]))
