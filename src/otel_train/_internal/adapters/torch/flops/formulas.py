"""Model FLOPs of PyTorch's matrix operators: two for each multiply-add.

Each formula gives the forward cost and that of the backward pass, which is the same again for each operand that
needs a gradient. So frozen weights and recomputation come out right without watching the backward pass.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Cost(NamedTuple):
    forward: int
    backward: int


def _product(left: torch.Tensor, right: torch.Tensor) -> Cost:
    forward = 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)
    return Cost(forward, forward * (left.requires_grad + right.requires_grad))


def _convolution(args: tuple[Any, ...], result: Any) -> Cost:
    image, weight, transposed = args[0], args[1], args[6]
    forward = 2 * (image if transposed else result).numel() * math.prod(weight.shape[1:])
    return Cost(forward, forward * (image.requires_grad + weight.requires_grad))


def _grouped_product(args: tuple[Any, ...], _: Any) -> Cost:
    left, right = args[:2]
    groups = left.shape[0] if left.dim() == right.dim() == 3 else 1  # otherwise they divide one dimension
    forward = 2 * groups * math.prod(left.shape[-2:]) * right.shape[-1]
    return Cost(forward, forward * (left.requires_grad + right.requires_grad))


def _attention(args: tuple[Any, ...], _: Any, positions: int = -2) -> Cost:
    query, key, value = args[:3]
    pairs = math.prod(query.shape[:-1]) * key.shape[positions]
    scores, mixing = 2 * pairs * query.shape[-1], 2 * pairs * value.shape[-1]
    score_gradients = query.requires_grad + key.requires_grad
    backward = scores * score_gradients + mixing * (bool(score_gradients) + value.requires_grad)
    return Cost(scores + mixing, backward)


def _recurrent(sequence: torch.Tensor, weights: list[torch.Tensor], directions: int, per_layer: int) -> Cost:
    """`weights` holds each layer's and direction's matrices in turn, the one for the input first."""
    positions = math.prod(sequence.shape[:-1])
    forward = backward = 0
    for index, weight in enumerate(weights):
        reads_sequence = index % per_layer == 0 and index < per_layer * directions
        cost = 2 * positions * weight.numel()
        forward += cost
        backward += cost * (weight.requires_grad + (sequence.requires_grad or not reads_sequence))
    return Cost(forward, backward)


def _cudnn_recurrent(args: tuple[Any, ...], _: Any) -> Cost:
    matrices = [weight for weight in args[1] if weight.dim() == 2]
    projected, bidirectional = args[8] > 0, args[13]
    return _recurrent(args[0], matrices, 1 + bidirectional, 2 + projected)


_ADDING = ("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv")
# Plain products, with the place of the first of their two operands.
PRODUCTS = {**dict.fromkeys(["mm", "bmm", "mv", "dot"], 0), **dict.fromkeys(_ADDING, 1)}
ATTENTION = "scaled_dot_product_attention"
PACKED_ATTENTION = "_varlen_attn"  # of shape (positions, heads, size), with the documents' offsets

FORMULAS: dict[str, Callable[[tuple[Any, ...], Any], Cost]] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot"], lambda args, _: _product(args[0], args[1])),
    **dict.fromkeys(_ADDING, lambda args, _: _product(args[1], args[2])),
    "linear": lambda args, _: _product(args[0], args[1].t()),
    **dict.fromkeys(["_grouped_mm", "grouped_mm", "grouped_mm_fallback"], _grouped_product),
    **dict.fromkeys(["convolution", "_convolution"], _convolution),
    **dict.fromkeys(
        [
            ATTENTION,
            "flex_attention",
            "_scaled_dot_product_flash_attention",
            "_scaled_dot_product_flash_attention_for_cpu",
            "_scaled_dot_product_efficient_attention",
            "_scaled_dot_product_cudnn_attention",
        ],
        _attention,
    ),
    PACKED_ATTENTION: lambda args, _: _attention(args, None, positions=0),
    "mkldnn_rnn_layer": lambda args, _: _recurrent(args[0], list(args[1:3]), 1, 2),
    "_cudnn_rnn": _cudnn_recurrent,
}

# For where the operators can't be watched: by a layer's `forward`, given its input, weight and output.
LAYER_FORMULAS: dict[Any, Callable[[Any, Any, Any], Cost]] = {
    torch.nn.Linear.forward: lambda x, weight, _: _product(x, weight.t()),
    **dict.fromkeys(
        [torch.nn.Conv1d.forward, torch.nn.Conv2d.forward, torch.nn.Conv3d.forward],
        lambda x, weight, output: _convolution((x, weight, *[None] * 5), output),
    ),
}

# Operators with these names do matrix work, so one with no formula above makes the total unknown.
MATRIX_OPERATOR = re.compile(
    r"^(?!.*(upsample|reorder|flatten|pack$|mask))"
    r".*(mm_?$|mm_|matmul|linear|conv(?!ert)|attention|transformer_enc|rnn|lstm_mps|cdist|euclidean)"
)
# The same for autograd nodes and for other libraries' operators.
MATRIX_NAME = re.compile(
    r"mm(backward|_|$)|^(add)?mv|^dot|scaleddot|rnn|compiled|checkpoint|att(entio)?n|flash"
    r"|(?<!bi)(?<!tri)(?<!upsample)linear|matmul|gemm|conv(?!ert)|scan|mlp|moe",
    re.IGNORECASE,
)
