"""What the script was asked to do, from its options and its module's settings. Read once, as a run begins."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from otel_train._internal.core.emitter import Emitter
from otel_train._internal.core.facts import Length, Script
from otel_train._internal.hooks.hyperparameters import flatten
from otel_train._internal.hooks.plan.loop_variables import LoopVariable
from otel_train._internal.hooks.plan.options import options
from otel_train._internal.util import stored

MAX_OPTIONS = 400
_MAX_VARIABLES = 2000

_ALL = r"((max|num|n|nb|total)_)?(train(ing)?_)?"
_UNITS: dict[Literal["epochs", "steps", "iterations"], str] = {
    "epochs": rf"{_ALL}epochs|(max|num|n|nb|total)_?epochs?",
    "steps": rf"{_ALL}(steps|updates)|max_(step|update)",
    "iterations": rf"{_ALL}(iters|iterations)|(max|num|n)_?iters?",
}
_SIMULATED = r"total_(time_?steps|frames|env_steps)|(max|num)_env_steps"
# The variables that count up to each, the likeliest first.
_COUNTERS = {
    "epochs": ("epoch",),
    "steps": ("global_step", "step"),
    "iterations": ("iter_num", "iteration", "iter", "itr", "it"),
    "simulated": ("global_step", "timestep", "timesteps", "env_steps", "frames", "step", "t"),
}
_SETTINGS = r"args|cfg|conf|config|flags|hp|hparams|hyperparameters|opts?|options|params|settings"
_ABOUT_TRAINING = rf"train\w*|run|exp\w*|optim\w*|solver|algo\w*|{_SETTINGS}"  # of a section of the configuration
_ABOUT_SOMETHING_ELSE = r"(?i)\b(diffusion|denois\w*|sampling|inference|rollouts?|unroll\w*|per|each|between|inner)\b"
_ADDS_EPOCHS = r"cooldown_epochs|n_epochs_decay|niter_decay"
_CUTS_EPOCHS = r"\w*(steps|iters|iterations|batches)_per_epoch|(max|limit)_(train_)?batches|dry_run"
_RESUMES = r"resume\w*|start_(epoch|step|iter)"


class _Setting(NamedTuple):
    name: str
    value: object
    holds: Callable[[], bool] = lambda: True

    @property
    def word(self) -> str:
        return self.name.rpartition(".")[2].lower()

    @property
    def total(self) -> int | None:
        """Scripts write `1e6`, and -1 or 0 for no limit."""
        value = self.value
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        return int(value) if is_whole and isinstance(value, int | float) and 1 <= value < 2**53 else None


def describe() -> tuple[Script, Callable[[Emitter], None] | None]:
    """Also gives what is to be called before each update, if anything."""
    options.add_given_by_spawn()
    shown = flatten(options.values(), limit=MAX_OPTIONS)
    variables = stored.attributes(sys.modules.get("__main__"))
    about_training = (name for name in shown if all(re.fullmatch(_ABOUT_TRAINING, s) for s in name.split(".")[:-1]))
    settings = [*(_Setting(name, shown[name]) for name in about_training), *_settings_among(variables)]
    if options.loop_variable is not None:
        return Script(shown), options.loop_variable.look
    if simulated := [each for each in settings if re.fullmatch(_SIMULATED, each.word) and each.total]:
        return _in_simulator(Script(shown), simulated, settings, variables)
    if _is_set(_ADDS_EPOCHS, settings):
        return Script(shown), None
    lengths = tuple(filter(None, map(_length, settings)))
    script = Script(shown, lengths, _is_set(_RESUMES, settings), _is_set(_CUTS_EPOCHS, settings))
    if len({(each.unit, each.total) for each in lengths}) != 1 or not (read := _counter(lengths[0].unit, variables)):
        return script, None
    first = lengths[0]
    return script, LoopVariable(first.name, first.total, lambda: read() if first.holds() else None).look


def _settings_among(variables: dict[str, Any]) -> Iterator[_Setting]:
    """A module's own numbers, as in nanoGPT, and those of its `args` or `config`."""
    for name, value in itertools.islice(variables.copy().items(), _MAX_VARIABLES):
        if type(value) in (int, float, bool):
            # Before its first update, a counter has not passed 1.
            yield _Setting(name, 0 if value == 1 else value, functools.partial(_is_still, variables, name, value))
        elif type(name) is str and re.fullmatch(_SETTINGS, name.lower()):
            held = stored.table(value) or {**stored.attributes(type(value)), **stored.attributes(value)}
            entries = itertools.islice(dict.items(held), _MAX_VARIABLES)
            yield from (_Setting(key, item) for key, item in entries if type(key) is str and type(item) in (int, float))


def _is_still(variables: dict[str, Any], name: str, value: object) -> bool:
    return type(now := variables.get(name)) is type(value) and now == value


def _length(setting: _Setting) -> Length | None:
    unit = next((unit for unit, names in _UNITS.items() if re.fullmatch(names, setting.word)), None)
    text = options.help_of(setting.name)
    if unit is None or setting.total is None or re.search(_ABOUT_SOMETHING_ELSE, text):
        return None
    if re.search(r"(?i)number of (\w+ )?epochs", text):  # as the DCGAN example's `--niter`
        unit = "epochs"
    return Length(setting.name, unit, setting.total, setting.holds)


def _is_set(names: str, settings: list[_Setting]) -> bool:
    """A first epoch of 1 is where some scripts always start."""
    found = [each for each in settings if re.fullmatch(names, each.word)]
    return any(each.value and each.value != -1 and (each.value != 1 or "start" not in each.word) for each in found)


def _counter(unit: str, variables: dict[str, Any]) -> Callable[[], object] | None:
    name = next((name for name in _COUNTERS[unit] if type(variables.get(name)) is int), None)
    return None if name is None else functools.partial(variables.get, name)


def _in_simulator(
    script: Script, totals: list[_Setting], settings: list[_Setting], variables: dict[str, Any]
) -> tuple[Script, Callable[[Emitter], None] | None]:
    """Its steps are no updates, and its `epochs` and `num_steps` are those of one rollout."""
    name, total = totals[0].name, totals[0].total or 0
    if any(each.total != total for each in totals):
        return script, None
    if read := _counter("simulated", variables):
        return script, LoopVariable(name, total, read, whole_rollouts=math.floor).look
    updates = _updates(total, {each.word: each.value for each in settings if type(each.value) in (int, float)})
    return script._replace(lengths=(Length(name, "steps", updates),) if updates else ()), None


def _updates(total: int, given: Mapping[str, Any]) -> int | None:
    """For loops with the usual options of PPO or DQN, whose counter is a local variable."""
    with contextlib.suppress(KeyError, ArithmeticError, ValueError):
        if "train_frequency" in given:
            return int((total - given["learning_starts"]) // given["train_frequency"])
        if "target_kl" not in given:
            rollouts = total // (given.get("num_envs", 1) * given["num_steps"])
            return int(rollouts * given["update_epochs"] * given["num_minibatches"])
    return None
