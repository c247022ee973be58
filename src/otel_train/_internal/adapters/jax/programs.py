"""What a jitted function does, read from its jaxpr."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_LOOPS = ("scan", "while")
_COMPUTE_TYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_OPAQUE = ("pallas_call", "ffi_call", "custom_partitioning", "attention", "ragged_dot", "scaled_", "bcoo_", "bcsr_")


@dataclass
class Program:
    gradients: bool = False
    update: bool = False
    update_in_loop: bool = False
    gradients_only_in_loop: bool = True
    flops: Counter[str | None] = field(default_factory=Counter)  # by compute type, over all devices
    unknown: str | None = None  # the reason, if the FLOPs can't be counted
    losses: list[int] = field(default_factory=list)  # the outputs that could be a loss


def read(jaxpr: Any) -> Program:
    program = Program()
    _walk(jaxpr, program, program.flops, 1, "", False)
    kinds = _kinds(jaxpr, [_SMOOTH] * len(jaxpr.invars), "")
    program.losses = [at for at, var in enumerate(jaxpr.outvars) if kinds[at] == _SMOOTH and var.aval.shape == ()]
    return program


def _walk(jaxpr: Any, program: Program, flops: Counter[str | None], times: int, around: str, in_loop: bool) -> None:
    for equation in jaxpr.eqns:
        name, stack = equation.primitive.name, f"{around}/{equation.source_info.name_stack}"
        if "transpose(" in stack:
            program.gradients = True
            program.gradients_only_in_loop &= in_loop
        if name in ("add", "add_any") and "jvp(" not in stack and _is_update(equation):
            program.update, program.update_in_loop = True, program.update_in_loop or in_loop
        if name in ("dot_general", "conv_general_dilated"):
            # Neither recomputation nor an optimizer's own products are model FLOPs.
            if "rematted_computation" not in stack and ("jvp(" in stack or not _is_update(equation)):
                flops[_COMPUTE_TYPES.get(str(equation.invars[0].aval.dtype))] += times * _cost(equation)
        elif any(word in name for word in _OPAQUE):
            program.unknown = f"the cost of {name} is unknown"
        else:
            _walk_inside(equation, program, flops, times, stack, in_loop)


def _walk_inside(
    equation: Any, program: Program, flops: Counter[str | None], times: int, stack: str, in_loop: bool
) -> None:
    name, parts = equation.primitive.name, []
    if name == "scan":
        times *= equation.params["length"]
    elif name == "shard_map":  # its shapes are one device's
        mesh = equation.params["mesh"]
        times *= math.prod(mesh.shape[axis] for axis in equation.params.get("manual_axes", mesh.axis_names))
    for inner in _inner_jaxprs(equation):
        parts.append(part := Counter[str | None]())
        # A loop that is itself differentiated is over layers or positions, not steps.
        _walk(inner, program, part, times, stack, in_loop or (name in _LOOPS and "jvp(" not in stack))
    if any(parts) and (name == "while" or (name == "cond" and any(part != parts[0] for part in parts))):
        program.unknown = f"the work inside lax.{'cond' if name == 'cond' else 'while_loop'} depends on the data"
    for part in parts[:1] if name == "cond" else parts:
        flops.update(part)


def _inner_jaxprs(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else (value,):
            inner = each if hasattr(each, "invars") else getattr(each, "jaxpr", None)
            if hasattr(inner, "eqns"):
                yield inner


def _is_update(equation: Any) -> bool:
    """Whether it was traced inside an optax optimizer, or in any library's `apply_updates`."""
    traceback = equation.source_info.traceback
    return traceback is not None and any(
        code.co_name == "apply_updates" or (code.co_name == "update_fn" and "optax" in code.co_filename)
        for code in traceback.raw_frames()[0]
    )


def _cost(equation: Any) -> int:
    (left, right), result = (var.aval.shape for var in equation.invars[:2]), equation.outvars[0].aval.shape
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return int(2 * math.prod(result) * math.prod(left[at] for at in numbers[0][0]))
    if not math.prod(right):
        return 0
    by_output = math.prod(result) * math.prod(right) // right[numbers.rhs_spec[0]]
    # A transposed convolution, or an input's gradient, has zeros among its products: count from its input.
    groups = equation.params["batch_group_count"]
    by_input = math.prod(left) * math.prod(right) // left[numbers.lhs_spec[1]] // groups
    return int(2 * min(by_output, by_input))


_ROUGH, _SMOOTH, _AFTER_GRADIENTS = range(3)


def _kinds(jaxpr: Any, inputs: list[int], around: str) -> list[int]:
    """Classify the outputs. A loss is smooth in the inputs (an accuracy is not) and uses no gradient (a norm does)."""
    kinds = {id(var): kind if _is_float(var) else _ROUGH for var, kind in zip(jaxpr.invars, inputs, strict=True)}
    for equation in jaxpr.eqns:
        stack = f"{around}/{equation.source_info.name_stack}"
        given = [kinds.get(id(var), _ROUGH) for var in equation.invars]
        inner = list(_inner_jaxprs(equation))
        if "transpose(" in stack:
            made = [_AFTER_GRADIENTS] * len(equation.outvars)
        elif len(inner) == 1 and (len(inner[0].invars), len(inner[0].outvars)) == (len(given), len(equation.outvars)):
            made = _kinds(inner[0], given, stack)
        else:
            made = [max(given, default=_ROUGH)] * len(equation.outvars)
        for var, kind in zip(equation.outvars, made, strict=True):
            kinds[id(var)] = kind if _is_float(var) or kind == _AFTER_GRADIENTS else _ROUGH
    return [kinds.get(id(var), _ROUGH) for var in jaxpr.outvars]


def _is_float(var: Any) -> bool:
    return "float" in str(getattr(var.aval, "dtype", ""))
