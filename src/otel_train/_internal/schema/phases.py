"""The phases that a run's time is divided into. They never overlap."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Phase(NamedTuple):
    name: str
    kind: Literal["step", "pause", "derived"]  # timed inside a step; timed between steps; or worked out by the core
    description: str
    on_device: bool = False  # its work is queued on the accelerator, so the host's clock does not measure it


PHASES = (
    Phase("startup", "derived", "From the run's beginning to its first step."),
    Phase("data", "step", "Waiting for a training batch."),
    Phase("forward", "step", "Model calls, and computing the loss.", on_device=True),
    Phase("backward", "step", "Backward passes, with any wait for other ranks inside them.", on_device=True),
    Phase("optimizer", "step", "Optimizer updates.", on_device=True),
    Phase("rollout", "step", "Acting or generating: model calls with no gradient whose results are then trained on."),
    Phase("evaluation", "pause", "Evaluations on the training thread."),
    Phase("checkpoint", "pause", "Saves and loads, while they block the training thread."),
    Phase("stalled", "derived", "Time with no progress that made a stall."),
    Phase("other", "derived", "All the rest, such as logging."),
)

NAMES = tuple(phase.name for phase in PHASES)
IN_STEP = tuple(phase.name for phase in PHASES if phase.kind == "step")
ON_DEVICE = tuple(phase.name for phase in PHASES if phase.on_device)
