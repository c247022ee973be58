"""The phases that a run's time is divided into. They never overlap."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Phase(NamedTuple):
    name: str
    kind: Literal["step", "pause", "derived"]  # timed inside a step; timed between steps; or worked out by the core
    description: str
    on_device: bool = False  # its work is queued on the accelerator, so the host's clock does not measure it


PHASES = (
    Phase("startup", "derived", "From the start of the run to its first step: imports, loading and set-up."),
    Phase("data", "step", "Waiting for a training batch."),
    Phase("forward", "step", "Model calls.", on_device=True),
    Phase("backward", "step", "Backward passes, including any wait for other ranks in them.", on_device=True),
    Phase("optimizer", "step", "Optimizer updates.", on_device=True),
    Phase("rollout", "step", "Acting or generating, to produce the data that the next steps train on."),
    Phase(
        "compilation", "step", "Compiling, by `torch.compile` or JAX, whether in a step, an evaluation or the start."
    ),
    Phase("evaluation", "pause", "Evaluations that run on the training thread."),
    Phase("checkpoint", "pause", "Saving and loading, for as long as training has to wait."),
    Phase("stalled", "derived", "Stalls: times when training made no progress for too long."),
    Phase("other", "derived", "Everything else, such as a loss outside the model, logging and gradient clipping."),
)

NAMES = tuple(phase.name for phase in PHASES)
IN_STEP = tuple(phase.name for phase in PHASES if phase.kind == "step")
ON_DEVICE = tuple(phase.name for phase in PHASES if phase.on_device)
