"""What the script was asked to do, from its options and its module's settings. Read once, as a run begins."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.facts import Attribute, Length, Script
from otel_train._internal.core.inferences import lengths as rules
from otel_train._internal.hooks.hyperparameters import flatten
from otel_train._internal.hooks.plan import module_settings
from otel_train._internal.hooks.plan.loop_variables import LoopVariable
from otel_train._internal.hooks.plan.options import options
from otel_train._internal.host import stacks
from otel_train._internal.host.loops.bounds import bounds_of
from otel_train._internal.runtime import runs

MAX_OPTIONS = 400


def describe() -> tuple[Script, Callable[[Emitter], None] | None]:
    """Also gives what is to be called before each update, if anything."""
    options.add_given_by_spawn()
    given, variables = options.values(), module_settings.variables()
    objects = module_settings.configurations()
    own = {name: value for each in (module_settings.numbers(), *objects) for name, value in dict.items(each)}
    shown = flatten(given | {name: value for name, value in own.items() if name not in given}, limit=MAX_OPTIONS)
    settings = [
        *_about_training(flatten(given, limit=MAX_OPTIONS), "option"),
        *_about_training(flatten(*objects, limit=MAX_OPTIONS), "object"),
        *_numbers_among(variables),
    ]
    if options.loop_variable is not None:
        return Script(shown), options.loop_variable.look
    if simulated := [each for each in settings if re.fullmatch(rules.SIMULATED, each.word) and each.total]:
        return _in_simulator(Script(shown), simulated, settings, variables)
    if rules.is_set(rules.ADDS_EPOCHS, settings):
        return Script(shown), None
    thread = runs.training_thread
    confirmed = rules.counted_towards(settings, bounds_of(stacks.frames_of(thread.ident), thread.optimizer_made_at))
    lengths = tuple(filter(None, (rules.length_of(each, options.help_of(each.name)) for each in confirmed)))
    script = Script(shown, lengths, rules.is_set(rules.RESUMES, settings), rules.is_set(rules.CUTS_EPOCHS, settings))
    if len({(each.unit, each.total) for each in lengths}) != 1 or not (read := _counter(lengths[0].unit, variables)):
        return script, None
    first = lengths[0]
    return script, LoopVariable(first.name, first.total, lambda: read() if first.holds() else None).look


def _about_training(values: dict[str, Attribute], origin: Literal["option", "object"]) -> Iterator[rules.Setting]:
    for name, value in values.items():
        if all(re.fullmatch(rules.ABOUT_TRAINING, section) for section in name.split(".")[:-1]):
            yield rules.Setting(name, value, origin=origin)


def _numbers_among(variables: dict[str, Any]) -> Iterator[rules.Setting]:
    """A module's own, as in nanoGPT."""
    for name, value in itertools.islice(variables.copy().items(), module_settings.MAX_VARIABLES):
        if type(value) in (int, float, bool):
            # Before its first update, a counter has not passed 1.
            holds = functools.partial(_is_still, variables, name, value)
            yield rules.Setting(name, 0 if value == 1 and value is not True else value, holds, "module")


def _is_still(variables: dict[str, Any], name: str, value: object) -> bool:
    return type(now := variables.get(name)) is type(value) and now == value


def _counter(unit: str, variables: dict[str, Any]) -> Callable[[], object] | None:
    name = next((name for name in rules.COUNTERS[unit] if type(variables.get(name)) is int), None)
    return None if name is None else functools.partial(variables.get, name)


def _in_simulator(
    script: Script, totals: list[rules.Setting], settings: list[rules.Setting], variables: dict[str, Any]
) -> tuple[Script, Callable[[Emitter], None] | None]:
    """Its steps are no updates, and its `epochs` and `num_steps` are those of one rollout."""
    name, total = totals[0].name, totals[0].total or 0
    if any(each.total != total for each in totals):
        return script, None
    if read := _counter("simulated", variables):
        return script, LoopVariable(name, total, read, whole_rollouts=math.floor).look
    updates = rules.updates_in_simulator(
        total, {each.word: each.value for each in settings if type(each.value) in (int, float)}
    )
    return script._replace(lengths=(Length(name, "steps", updates),) if updates else ()), None
