"""The mistakes that raise no error: each cause, with its kind of finding and its remedy."""

from __future__ import annotations

from typing import NamedTuple

NOT_LEARNING, UNTRAINED, NOT_CLEARED = "not_learning", "untrained_parameters", "gradients_not_cleared"
WRONG_MODE, DUPLICATE_DATA, BAD_RESUME = "wrong_mode", "duplicate_data", "bad_resume"
KINDS = NOT_LEARNING, UNTRAINED, NOT_CLEARED, WRONG_MODE, DUPLICATE_DATA, BAD_RESUME
LAYERS, HOT_LINES = "layers", "hot_lines"  # no mistakes, but they are switched off in the same way


class Cause(NamedTuple):
    kind: str
    headline: str
    advice: str


# By the reason for which an update changes nothing.
SKIPPED, ZERO_RATE, NO_GRADIENTS, ZERO_GRADIENTS = "skipped", "zero_learning_rate", "no_gradients", "zero_gradients"
INERT = {
    SKIPPED: Cause(
        NOT_LEARNING, "The gradient scaler skipped the update", "Find what overflows, or train in bfloat16."
    ),
    ZERO_RATE: Cause(
        NOT_LEARNING,
        "The learning rate was 0",
        "See that the schedule is as long as the run, and that scheduler.step() is called once for each of its steps.",
    ),
    NO_GRADIENTS: Cause(
        NOT_LEARNING,
        "No parameter of the optimizer had a gradient",
        "Call backward() before step() and zero_grad() after it, and give the optimizer the model that is called.",
    ),
    ZERO_GRADIENTS: Cause(
        NOT_LEARNING,
        "Every gradient was zero",
        "Look for a mask or a weight of 0 in the loss, an operator such as round(), or a zero_grad() before step().",
    ),
}

CUT_OFF = Cause(
    UNTRAINED,
    "Some weights never get a gradient",
    "Look for a detach(), a no_grad(), an unused output or a checkpoint() that lacks use_reentrant=False. "
    "To freeze weights on purpose, call requires_grad_(False).",
)
NEVER_CALLED = Cause(
    UNTRAINED, "Some weights are never trained", "Use them in forward(), remove them, or call requires_grad_(False)."
)
NO_OPTIMIZER = Cause(
    UNTRAINED,
    "Some weights are in no optimizer",
    "Make the optimizer after the last change to the model, and keep lists of layers in nn.ModuleList. "
    "To freeze weights on purpose, call requires_grad_(False).",
)
CARRIED_OVER = Cause(
    NOT_CLEARED, "Gradients are not cleared", "Call optimizer.zero_grad() after each optimizer.step()."
)
LEFT_IN_EVAL = Cause(WRONG_MODE, "The model trains in eval mode", "Call model.train() after each evaluation.")
SAME_SHUFFLE = Cause(
    DUPLICATE_DATA,
    "The shuffle is the same in each epoch",
    "Call sampler.set_epoch(epoch) before each epoch, and set the random seed only once.",
)
SAME_IN_WORKERS = Cause(
    DUPLICATE_DATA,
    "The loader's workers give the same batches",
    "Give each worker a part of the data or a seed of its own, by torch.utils.data.get_worker_info().",
)
SAME_ON_RANKS = Cause(
    DUPLICATE_DATA,
    "Data-parallel ranks train on the same batches",
    "Give the loader sampler=DistributedSampler(dataset), or add the rank to the seed that draws the batches.",
)
WEIGHTS_LOST = Cause(
    BAD_RESUME,
    "The resume lost the weights",
    "Call model.load_state_dict() with strict=True. A wrapper such as DDP adds a prefix to the keys.",
)
STATE_LOST = Cause(
    BAD_RESUME,
    "The resume lost the optimizer's state",
    "Save optimizer.state_dict(), and restore it with optimizer.load_state_dict().",
)
SCHEDULE_LOST = Cause(
    BAD_RESUME,
    "The resume lost the schedule",
    "Save scheduler.state_dict(), and restore it with scheduler.load_state_dict().",
)
PLACE_LOST = Cause(
    BAD_RESUME,
    "The resume lost its place in the data",
    "Save and restore the loader's position and the random state, or skip the batches that were already used.",
)
