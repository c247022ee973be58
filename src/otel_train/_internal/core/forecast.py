"""A run's planned steps and its ETA."""

from __future__ import annotations

from typing import NamedTuple

from otel_train._internal.core.plans import Plan
from otel_train._internal.core.run import Run


class Forecast(NamedTuple):
    plan: Plan | None = None  # with a step number, which goes on from before a resume
    remaining_time: float | None = None
    epoch_remaining_time: float | None = None


def forecast(run: Run, now: float) -> Forecast:
    steps, before = run.steps.count, run.steps.start_step or 0
    plan, epoch = run.plans.read(steps, run.epochs.span(), run.trained.optimizer_created)
    by_trainer = run.fits.read(steps)
    plan, epoch = by_trainer[0] or plan, by_trainer[1] or epoch
    if (declared := run.tally.settings.total_steps) is not None:
        plan = Plan(declared - before, "total_steps") if declared >= run.steps.number else None
    numbered = plan and plan._replace(last_step=plan.last_step + before)
    if (pace := run.tally.totals.seconds_per_step(run.first_step_counts)) is None:
        return Forecast(numbered)

    unaccounted = max(0.0, now - run.phase_times.accounted_until)
    remaining = in_epoch = None
    if plan is not None:
        ahead = (plan.last_step - steps) * pace + run.interruptions.seconds_until(plan.last_step, steps)
        under_way = pace + run.interruptions.seconds_until(steps, steps)
        remaining = max(0.0, ahead - min(unaccounted, under_way))
    if run.fits.deadline is not None:
        allowed = max(0.0, run.fits.deadline - now)
        remaining = allowed if remaining is None else min(remaining, allowed)
    if epoch is not None:
        ahead = (epoch.last_step - steps) * pace + run.interruptions.seconds_until(epoch.last_step - 1, steps)
        in_epoch = max(0.0, ahead - min(unaccounted, pace))
    return Forecast(numbered, remaining, in_epoch)
