"""Whether the loss has left its course, judged by steps and never by the clock.

A level is the median of a few losses. The loss is away once most of the latest losses are above twice the best level
so far, and above what their noise explains. That is a divergence unless the loss looks set to come back.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_high as median
from typing import NamedTuple

from otel_train._internal.schema import thresholds
from otel_train._internal.schema.record_format import RiseKind

_LOOK_EVERY, _WINDOW, _REMEMBERED = 10, 20, 60  # losses
_FIRST_LOSSES, _LAST_LOSSES = 5, 3
_FIRST_LOSS_MARGIN = 5.0  # a single loss stands for a level only with this much to spare
_NEAR_ZERO = 1e-4
_NOISE_FACTOR, _ONE_LOSS_NOISE_FACTOR = 1.5, 3.0  # standard deviations: for most of a window, and for single losses
_JUMP = 1.8  # within the remembered losses; anything slower is a climb
_SAME_LEVEL, _LEAST_FALL = 1.02, 1.05
_FALL_NOISE_FACTOR = 2.0  # standard deviations of one loss, for a fall between two single levels
_KEPT_LEVELS = 96
_PRECEDENT_HEIGHT, _PRECEDENT_LENGTH = 2.0, 2.5  # times those of a rise that ended; a restart's period often doubles


class Rise(NamedTuple):
    step: int  # the first whose loss was off the course
    usual: float  # the size of the loss until then
    kind: RiseKind


class _Loss(NamedTuple):
    step: int
    size: float  # without its sign
    work: float  # the tokens, samples or batches that it may be a sum over


@dataclass
class _Away:
    since: int  # a count of losses
    limit: float  # it is back at or below this level
    jump: tuple[int, float] | None  # the step, and the level before it
    after_a_restart: bool
    noise: float
    peak: float
    levels: list[float]  # evenly spread over the rise
    looks: int = 0
    stride: int = 1  # looks for each of `levels`

    def add(self, level: float) -> None:
        self.peak, self.looks = max(self.peak, level), self.looks + 1
        if not self.looks % self.stride:
            self.levels.append(level)
        if len(self.levels) > _KEPT_LEVELS:
            self.levels, self.stride = self.levels[::2], self.stride * 2

    def is_falling(self) -> bool:
        """Its last third is the lowest, and below another by more than noise explains."""
        third = max(1, len(self.levels) // 3)
        first, middle = median(self.levels[:third]), median(self.levels[-2 * third :][:third])
        fall = max(_LEAST_FALL, math.exp(_FALL_NOISE_FACTOR * self.noise / math.sqrt(third)))
        last = median(self.levels[-third:])
        return last * _SAME_LEVEL < middle and last * fall < max(first, middle)


class Course:
    def __init__(self) -> None:
        self.measures_progress = True  # a policy's loss, a GAN's or a signed one may rise in a sound run
        self._steps: deque[int] = deque(maxlen=_REMEMBERED)  # these three are the columns of `_Loss`
        self._sizes: deque[float] = deque(maxlen=_REMEMBERED)
        self._work: deque[float] = deque(maxlen=_REMEMBERED)
        self._count = 0
        self._first = self._start = self._best = 0.0
        self._best_work = 1.0
        self._last_as_low: list[tuple[float, int]] = []  # rising levels, each with the last step that was as low
        self._away: _Away | None = None
        self._precedent = 0.0, 0  # the greatest height and length of the rises that have ended
        self._restarted_at = -math.inf

    def add(self, step: int, loss: float, work: float = 1.0) -> None:
        """A finite one."""
        self._steps.append(step)
        self._sizes.append(abs(loss))
        self._work.append(work)
        self._count += 1
        if loss < 0 or not (loss or self._first):
            self.measures_progress = False
        if self._count <= _FIRST_LOSSES:
            self._begin()
        elif not self._count % _LOOK_EVERY:
            self._look()

    def extend(self, first_step: int, losses: list[float], work: Sequence[float]) -> None:
        """As `add`, for consecutive steps after a run's first few."""
        if min(losses) < 0 or not (all(losses) or self._first):
            self.measures_progress = False
        start = 0
        while start < len(losses):
            end = min(len(losses), start + _LOOK_EVERY - self._count % _LOOK_EVERY)
            self._steps.extend(range(first_step + start, first_step + end))
            self._sizes.extend(map(abs, losses[start:end]))
            self._work.extend(work[start:end])
            self._count, start = self._count + end - start, end
            if not self._count % _LOOK_EVERY:
                self._look()

    def restarted(self) -> None:
        """The learning rate has jumped up, so the loss will too."""
        if self._count > _WINDOW:  # not a warm-up
            self._restarted_at = self._count

    def rise(self, ends_in_nan: bool = False) -> Rise | None:
        """With `ends_in_nan` even one high loss counts, since the next was not finite."""
        if self._count < 2 or (self._is_on_course() and not ends_in_nan):
            return None
        losses = self._losses()
        lowest = min(each.size for each in losses[-(1 if ends_in_nan else _LAST_LOSSES) :])
        found = self._of_a_measure(losses, lowest) if self._is_a_measure() else self._of_any_loss(losses, lowest)
        if not ends_in_nan:
            return found
        if found is None or found.kind == "passing":
            found = _high_tail(losses, 0.0 if self._is_a_measure() else 1.0)
        return found and found._replace(kind="diverged")

    def _is_on_course(self) -> bool:
        """The usual case, told from the last loss alone: it is under each level at which a rise begins."""
        if not self._is_a_measure():
            return self._sizes[-1] <= thresholds.EXPLODED_ANY_LOSS_FACTOR
        exploded = max(self._start, self._best) * thresholds.EXPLODED_FACTOR
        return self._away is None and self._sizes[-1] <= min(exploded, self._given_back(thresholds.DIVERGED_SHARE))

    def _losses(self) -> list[_Loss]:
        return list(map(_Loss, self._steps, self._sizes, self._work))

    def _begin(self) -> None:
        step, self._first, self._best_work = self._losses()[0]
        self._best, self._last_as_low = self._first * _FIRST_LOSS_MARGIN, [(self._first, step)]
        self._start = min(self._best, median(self._sizes))

    def _is_a_measure(self) -> bool:
        return self.measures_progress and (self._first >= _NEAR_ZERO or self._count >= _WINDOW)

    def _growth(self, work: Sequence[float]) -> float:
        """A loss that is a sum grows with the number of its terms."""
        return max(1.0, sum(work) / len(work) / self._best_work)

    def _given_back(self, share: float) -> float:
        """The level that is well above the best, and undoes this share of the progress since the start."""
        return max(self._best * thresholds.DIVERGED_FACTOR, self._best + share * (self._start - self._best))

    def _look(self) -> None:
        sizes = list(self._sizes)
        window = sorted(sizes[-_WINDOW:])
        level, most = window[len(window) // 2], window[len(window) // 4]
        if self._count == _WINDOW and self._first < min(_NEAR_ZERO, level / _FIRST_LOSS_MARGIN):
            self.measures_progress = False  # it grows from 0, as a penalty for leaving the first policy does
        self._note_level(median(sizes[-_LOOK_EVERY:]), self._steps[-1])
        if (away := self._away) is not None:
            self._follow(away, level)
            return
        limit = self._given_back(thresholds.DIVERGED_LEAST_SHARE)
        if most > limit and most > (limit := limit * (growth := self._growth(list(self._work)[-_WINDOW:]))):
            noise = _noise(sizes)
            if most > (limit := max(limit, self._best * growth * math.exp(_NOISE_FACTOR * noise))):
                self._leave(level, limit, noise)
                return
        if (usual := median(sizes)) < self._best or self._count == _LOOK_EVERY:
            self._best, self._best_work = usual, sum(self._work) / len(self._work)

    def _note_level(self, level: float, step: int) -> None:
        lower = self._last_as_low
        while lower and lower[-1][0] >= level:
            lower.pop()
        if lower and level <= lower[-1][0] * _SAME_LEVEL:
            level = lower.pop()[0]
        lower.append((level, step))

    def _leave(self, level: float, limit: float, noise: float) -> None:
        losses = self._losses()
        before, jump = _level_before(losses, level), None
        if level > before * _JUMP:
            step = _onset(losses, min(max(before, limit / 2) * 2, math.sqrt(max(before, limit / 4) * level)))
            jump = None if step is None else (step, before)
        since = self._count - (sum(each.step >= jump[0] for each in losses) if jump else _WINDOW)
        restarted = self._restarted_at > self._count - _REMEMBERED
        self._away = _Away(since, limit, jump, restarted, noise, level, [level])

    def _follow(self, away: _Away, level: float) -> None:
        if level <= away.limit:
            height, length = self._precedent
            self._away, self._precedent = None, (max(height, away.peak), max(length, self._count - away.since))
        else:
            away.add(level)

    def _of_a_measure(self, losses: list[_Loss], lowest: float) -> Rise | None:
        growth = self._growth([each.work for each in losses[-_WINDOW:]])
        untrained, severe = max(self._start, self._best) * growth, self._given_back(thresholds.DIVERGED_SHARE) * growth
        has_exploded = lowest > untrained * thresholds.EXPLODED_FACTOR
        if (away := self._away) is None:
            tail = _high_tail(losses, 0.0, _LAST_LOSSES) if lowest > severe else None
            if has_exploded:
                return Rise(*(tail[:2] if tail else self._left(severe)), "diverged")
            is_usual = self._restarted_at > self._count - _WINDOW or lowest < self._precedent[0] * _PRECEDENT_HEIGHT
            return tail._replace(kind="passing") if tail and is_usual else tail
        # A climb has left the course where it had made a tenth of its way, on a log scale.
        base = away.limit / thresholds.DIVERGED_FACTOR
        onset = away.jump or self._left(min(away.limit, base**0.9 * max(away.peak, lowest) ** 0.1))
        return Rise(*onset, "diverged" if has_exploded else self._kind(away, losses, untrained, severe))

    def _kind(self, away: _Away, losses: list[_Loss], untrained: float, severe: float) -> RiseKind:
        level, length = median(each.size for each in losses[-_LOOK_EVERY:]), self._count - away.since
        height, longest = self._precedent
        is_ruined = level > untrained * thresholds.DIVERGED_FACTOR ** (3 if away.after_a_restart else 1)
        is_back = max(each.size for each in losses[-_LAST_LOSSES:]) <= away.limit
        has_precedent = level <= height * _PRECEDENT_HEIGHT and length <= longest * _PRECEDENT_LENGTH
        if is_back or has_precedent or (away.is_falling() and not is_ruined):
            return "passing"
        if is_ruined or (level > severe and not away.after_a_restart):
            return "diverged" if length >= thresholds.DIVERGED_MIN_STEPS else "sudden"
        share = thresholds.DIVERGED_RESTART_RUN_SHARE if away.after_a_restart else thresholds.DIVERGED_MILD_RUN_SHARE
        return "diverged" if length >= max(thresholds.DIVERGED_MILD_STEPS, share * self._count) else "passing"

    def _of_any_loss(self, losses: list[_Loss], lowest: float) -> Rise | None:
        scale = max(1.0, self._start)
        if lowest <= scale * thresholds.EXPLODED_ANY_LOSS_FACTOR:
            return None
        left = self._left(scale * math.sqrt(thresholds.EXPLODED_ANY_LOSS_FACTOR))
        tail = _high_tail(losses, 1.0)
        return Rise(*(tail[:2] if tail and tail.step < left[0] + _WINDOW else left), "diverged")

    def _left(self, level: float) -> tuple[int, float]:
        """The step after the last that was at or below this level, and the level then."""
        usual, step = next((each for each in reversed(self._last_as_low) if each[0] <= level), self._last_as_low[0])
        return step + 1, usual


def _noise(sizes: Sequence[float]) -> float:
    """The standard deviation of their logarithms. It is read from neighbours, so that a jump adds nothing."""
    changes = [abs(math.log(a) - math.log(b)) for a, b in itertools.pairwise(sizes) if a and b]
    return min(median(changes) / 0.954, 100.0) if changes else 0.0


def _level_before(losses: list[_Loss], level: float) -> float:
    """That of the earlier half. In a run's first steps, that may have only its first loss to go by."""
    before = median(each.size for each in losses[: max(1, len(losses) // 2)])
    return losses[0].size if len(losses) < _REMEMBERED and before * _JUMP > level else before


def _onset(losses: list[_Loss], limit: float) -> int | None:
    """Where the stretch at the end begins in which high losses outnumber the others by most."""
    leads = list(itertools.accumulate(1 if each.size > limit else -1 for each in reversed(losses)))
    return losses[-1 - leads.index(max(leads))].step if max(leads) > 0 else None


def _high_tail(losses: list[_Loss], least: float, length: int = 1) -> Rise | None:
    """The last `length` losses or more, if they are far above those before. A level under `least` counts as that."""
    earlier = [each.size for each in losses[: max(1, len(losses) // 2)]]
    usual, factor = median(earlier), math.exp(_ONE_LOSS_NOISE_FACTOR * _noise([max(each, least) for each in earlier]))
    if len(losses) < _WINDOW:  # too few for their noise to be known
        usual, factor = earlier[0], _FIRST_LOSS_MARGIN * thresholds.DIVERGED_FACTOR
    limit = max(usual, least) * max(thresholds.DIVERGED_FACTOR, factor)
    step = _onset(losses, limit) if limit and all(each.size > limit for each in losses[-length:]) else None
    return None if step is None else Rise(step, usual, "sudden")
