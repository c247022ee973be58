"""What a jitted function's calls with one set of argument shapes mean for the run."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax

from otel_train._internal.adapters.jax import programs
from otel_train._internal.adapters.jax.programs import Program
from otel_train._internal.core.facts import Call, Devices
from otel_train._internal.util.diagnostics import printable

_SMALL = 1024  # elements
_MODEL = 0  # JAX has no model objects to tell apart
# A cache that lasts as long as JAX's own, and holds nothing of any run.
_programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()


@dataclass
class Signature:
    program: Program
    call: Call
    matrices: frozenset[tuple[int, ...]]  # the shapes of its floating inputs that are not a batch's
    loss: int | None  # among the leaves of the result
    smallest: int | None  # a leaf to wait for

    def same_as(self, other: Signature) -> bool:
        return (self.program, self.call.rows, self.loss, self.smallest) == (
            other.program,
            other.call.rows,
            other.loss,
            other.smallest,
        )


def describe(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Signature:
    # Found in the cache that the call has just filled: the function is not run again.
    jaxpr = jitted.trace(*args, **kwargs).jaxpr
    if (program := _programs.get(jaxpr)) is None:
        program = _programs[jaxpr] = programs.read(jaxpr.jaxpr)
    paths, leaves = zip(*found, strict=True) if (found := jax.tree_util.tree_leaves_with_path(result)) else ((), ())
    call = Call(_MODEL, program.gradients, program.gradients, why_no_flops=program.unknown)
    share = _place(call, leaves)
    if program.unknown is None:
        call.flops = call.forward_flops = program.flops.total() * share
    kind = max(program.flops, key=program.flops.__getitem__, default=None)
    # What an accelerator makes of float32 depends on settings that the jaxpr doesn't show.
    call.compute_type = None if kind == "fp32" and call.devices and call.devices.accelerated else kind

    batches, weights = _divide([*args, *kwargs.values()], leaves)
    rows = {shape[0] for shape in batches}
    call.rows = rows.pop() if len(rows) == 1 and share == 1 else None
    small = [(leaf.size, at) for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array) and leaf.size <= _SMALL]
    matrices = frozenset(shape for shape in (weights if program.gradients else weights + batches) if len(shape) > 1)
    loss = _loss(program, paths) if len(paths) == len(jaxpr.jaxpr.outvars) else None
    return Signature(program, call, matrices, loss, min(small)[1] if small else None)


def _place(call: Call, leaves: tuple[Any, ...]) -> float:
    """Set `call.devices`. Gives this process's share of them."""
    sharding = next((leaf.sharding for leaf in leaves if isinstance(leaf, jax.Array)), None)
    if sharding is None or not (own := list(sharding.addressable_devices)):
        return 1.0
    if own[0].platform == "cpu":
        call.devices = Devices("cpu")
    else:
        call.devices = Devices(printable(own[0].device_kind), True, len(own), None if own[0].platform == "gpu" else ())
    return len(own) / len(sharding.device_set)


def _divide(arguments: list[Any], outputs: tuple[Any, ...]) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The shapes of the batch, and of the state: those arguments that come back, updated or as gradients."""
    returned = Counter(_shapes(outputs))
    batches: list[tuple[int, ...]] = []
    weights: list[tuple[int, ...]] = []
    for argument in arguments:
        shapes = _shapes(jax.tree_util.tree_leaves(argument))
        # Of a state with an optimizer's moments in it, only the weights' gradients may come back.
        comes_back = all(each in returned for each in shapes)
        (weights if comes_back else batches).extend(shape for shape, _ in shapes)
    return batches, weights


def _shapes(leaves: Any) -> list[tuple[tuple[int, ...], bool]]:
    """With whether each is floating. Scalars and random keys are left out."""
    arrays = [(tuple(leaf.shape), str(leaf.dtype)) for leaf in leaves if getattr(leaf, "ndim", 0)]
    return [
        (shape, "float" in kind) for shape, kind in arrays if "key" not in kind and (shape, kind) != ((2,), "uint32")
    ]


def _loss(program: Program, paths: tuple[Any, ...]) -> int | None:
    """The output named `loss`, or else the only one that could be a loss and has no other name."""
    names = {
        at: getattr(paths[at][-1], "key", getattr(paths[at][-1], "name", None)) if paths[at] else None
        for at in program.losses
    }
    named = [at for at, name in names.items() if name == "loss"]
    candidates = named or [at for at, name in names.items() if name is None or "loss" in str(name)]
    return candidates[0] if len(candidates) == 1 else None
