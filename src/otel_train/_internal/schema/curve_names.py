"""The names of a run's curves, and what a name says about its value."""

from __future__ import annotations

import functools
import re
from typing import Literal, TypeAlias

Mode: TypeAlias = Literal["min", "max"]

OWN = LOSS, LEARNING_RATE, GRADIENT_NORM = "loss", "learning_rate", "gradient_norm"  # the hooks find these
_LOGGED, _MEANS = "logged/", "<mean>"

_VALIDATION = "val", "valid", "validation", "dev", "eval", "evaluation", "test"  # the best to choose by come first
_TRAINING = "train", "training", "logged"
_LOWER = r"loss(es)?|err(or)?|ppl|perplexity|r?mse|mae|mape|nll|wer|cer|bpb|bpc|fid"
_HIGHER = (
    r"acc(uracy)?|f1|auc|auroc|rewards?|rew|returns?|(sacre)?bleu|rouge\w*|map|m?iou|dice|precision|recall|top[15]"
    r"|psnr|ssim|ndcg|mrr"
)
_NOT_A_SCORE = {"scale", "weight", "coef", "std", "var", "variance", "time", "runtime", "count", "len", "length"}
_NOT_A_SCORE |= {"steps", "norm", "grad", "gradient", "accum", "size", "rejected"}


def of_logged(name: str) -> str:
    """A tracker's `loss` may be another than ours, such as a running mean, so it has a curve of its own."""
    return _LOGGED + name if name in OWN else name


def of_means(name: str) -> str:
    """The curve that a record has beside this one, since no mean can be taken of thinned points."""
    return _MEANS + name


def holds_means(name: str) -> bool:
    return name.startswith(_MEANS)


def are_batches(values: int, is_first_step: bool) -> bool:
    """Whether so many values of a validation score at one step are its batches'. A last evaluation may come twice."""
    return values >= (2 if is_first_step else 3)


def loss_of_optimizer(index: int) -> str:
    """Where each has a loss of its own, as in a GAN."""
    return f"loss/optimizer.{index}"


def better(name: str) -> Mode | None:
    """None where the name does not say, or says both."""
    words = _words(name)
    lower, higher = (any(re.fullmatch(rf"({kind})\d*", word) for word in words) for kind in (_LOWER, _HIGHER))
    if _NOT_A_SCORE.intersection(words) or not (lower or higher):
        return None
    return "min" if is_loss(name) or not higher else None if lower else "max"


def is_loss(name: str) -> bool:
    return "loss" in (words := _words(name)) and _NOT_A_SCORE.isdisjoint(words)


def validation_rank(name: str) -> int | None:
    """None unless it is measured on held-out data. A test set comes last."""
    words = _words(name)
    return next((at for at, word in enumerate(_VALIDATION) if word in words), None)


@functools.lru_cache(1024)
def validation_order(name: str) -> tuple[int, bool, int, str] | None:
    """None unless it is a score on held-out data. The least is the one to choose by: a loss before any other."""
    if (rank := validation_rank(name)) is None or better(name) is None:
        return None
    return rank, not is_loss(name), len(name), name


def quantity(name: str) -> str:
    """The same for `train/acc` and `val_acc`."""
    found = " ".join(word for word in _words(name) if word not in _VALIDATION + _TRAINING) or name
    return {"lr": "learning rate", "grad norm": "gradient norm"}.get(found, found)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())
