"""Every telemetry name, once. docs/reference.md is generated from this module."""

from __future__ import annotations

from typing import Literal, NamedTuple

from otel_train._internal.schema import mistakes, phases

Kind = Literal["counter", "updowncounter", "gauge", "histogram"]
# How the ranks' values make the job's figure. The report and the Prometheus rules both follow this column.
AcrossRanks = Literal[
    "sum", "mean", "maximum", "minimum",
    "one for each rank", "once for each `hw.id`", "the same for the ranks of one machine",
    "once for each `training.role.pipeline`",
]  # fmt: skip


class Metric(NamedTuple):
    name: str
    kind: Kind
    unit: str
    across_ranks: AcrossRanks
    description: str


METRICS: list[Metric] = []
SPANS: dict[str, str] = {}
EVENTS: dict[str, str] = {}
ATTRIBUTES: dict[str, str] = {}


def _metric(name: str, kind: Kind, unit: str, across_ranks: AcrossRanks, description: str) -> Metric:
    METRICS.append(Metric(name, kind, unit, across_ranks, description))
    return METRICS[-1]


def _named(table: dict[str, str], name: str, description: str) -> str:
    table[name] = description
    return name


def _attribute(name: str, description: str) -> str:
    return _named(ATTRIBUTES, name, description)


STATES = ("running", "completed", "failed", "interrupted")
STEP_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 100, 300, 3600)
RARE_BUCKETS = (1, 10, 60, 600, 3600)  # each is a series for every rank
# A rank exports the first of these that holds.
CONDITIONS = {
    "timed_out": "The scheduler's time limit ended the rank.",
    "peer_failed": "The rank failed because another was gone or late: its error says so, or it had long been waiting.",
    "library_failed": "The rank failed with a general error, such as RuntimeError, that another's death may cause too.",
    "failed": "The rank failed with an error of its own.",
    "interrupted": "A signal ended the rank.",
    "stopped_early": "The rank ended cleanly, before 90% of planned steps that were known for certain.",
    "waiting": "The rank has been waiting for other ranks for longer than the stall threshold.",
    "stalled": "The rank has a stall of its own, or had one when it was ended.",
    "idle": "The rank has done nothing for as long as the stall threshold, before or after its training loop.",
    "busy": "The rank takes no steps and has no stall: it saves, evaluates, computes, or waits for a child or GPU.",
    "unsynchronized": "The rank is a data-parallel replica, and has exchanged no gradients with the others.",
    "not_learning": "Most of the rank's optimizer updates leave the weights unchanged.",
    "memory_growing": "The job's use of host memory is growing towards its limit.",
    "gc_bound": "Python's garbage collector takes over 15% of the steps' time.",
    "cpu_starved": "The training thread spends over 30% of the time waiting for a CPU.",
}
GPU_FAULTS = ("lost", "uncorrected_error", "xid", "throttled")  # the gravest first
HW_STATES = ("ok", "degraded", "failed")
_PER_GPU: AcrossRanks = "once for each `hw.id`"
_PER_HOST: AcrossRanks = "the same for the ranks of one machine"

# fmt: off
STEPS = _metric("training.steps", "counter", "{step}", "maximum", "Steps finished in this run.")
SAMPLES = _metric("training.samples", "counter", "{sample}", "sum", "Samples trained on. Validation is left out.")
TOKENS = _metric("training.tokens", "counter", "{token}", "sum", "Tokens trained on, without padding.")
GENERATED_TOKENS = _metric("training.generated_tokens", "counter", "{token}", "sum",
    "Tokens generated in rollouts, without prompts and padding.")
ENVIRONMENT_STEPS = _metric("training.environment_steps", "counter", "{step}", "sum",
    "Steps that rollouts have taken in their environments, where the library or the script counts them.")
FLOPS = _metric("training.flops", "counter", "{flop}", "sum",
    "Matrix FLOPs of the forward and backward passes, without rollouts. Absent if any step's are unknown.")
MODEL_PARAMETERS = _metric("training.model.parameters", "gauge", "{parameter}",
    "once for each `training.role.pipeline`", "Parameters of the models being trained, or of this rank's stages.")
NONFINITE_STEPS = _metric("training.nonfinite_steps", "counter", "{step}", "maximum",
    "Steps whose loss was NaN or infinite.")
FIRST_NONFINITE_STEP = _metric("training.first_nonfinite_step", "gauge", "{step}", "minimum",
    "The step at which the loss turned NaN or infinite, if it has. "
    "It moves to a later step only if the loss was finite for 100 steps in between.")
NONFINITE_VALUES = _metric("training.nonfinite_values", "counter", "{value}", "maximum",
    "NaN or infinite values of each watched training.scalar.name.")
LOSS_SPIKES = _metric("training.loss_spikes", "counter", "{step}", "maximum", "Steps at which a loss spike began.")
SKIPPED_STEPS = _metric("training.skipped_steps", "counter", "{step}", "maximum",
    "Steps with an update that a gradient scaler skipped. Absent with no scaler.")
STALLS = _metric("training.stalls", "counter", "{stall}", "maximum", "Stalls so far, including a current one.")
STEP_DURATION = _metric("training.step.duration", "histogram", "s", "sum",
    "Time from the end of one step to the end of the next, without evaluations and checkpoints. "
    "After 100 steps it counts an even sample of at most about 2 steps a second, and every stalled step.")
EPOCH_DURATION = _metric("training.epoch.duration", "histogram", "s", "sum", "Length of an epoch.")
CHECKPOINT_DURATION = _metric("training.checkpoint.duration", "histogram", "s", "sum",
    "Length of a checkpoint that succeeded, by training.checkpoint.operation.")
PHASE_TIME = _metric("training.phase.time", "counter", "s", "mean",
    "Time by training.phase.name. Phases never overlap, and add up to the elapsed time at the end.")
PEER_WAIT_TIME = _metric("training.peer_wait.time", "counter", "s", "mean",
    "Time spent waiting for other ranks, the transfer included. It overlaps the phases. "
    "On a GPU, only the wait for DDP's all-reduce.")
CURRENT_PEER_WAIT = _metric("training.peer_wait.current", "gauge", "s", "maximum",
    "How long the present wait for other ranks has lasted; 0 with none. Absent where a wait would not be seen.")
STEP_WORK = _metric("training.step.work", "gauge", "s", "one for each rank",
    "This rank's own work in a step, by training.phase.name, without its timed waits for other ranks. It is the mean "
    "over the last 40 seconds or more, leaving out the slowest quarter. Only in a job of several ranks.")
STEP_WORK_MARGIN = _metric("training.step.work_margin", "gauge", "s", "one for each rank",
    "How far training.step.work may exceed another rank's just through noise, or through waiting for a CPU. "
    "Has training.peer_group and training.timed_waits.")
STEP_CPU_WAIT = _metric("training.step.cpu_wait", "gauge", "s", "one for each rank",
    "The part of training.step.work_margin that is the wait for a CPU. Only on an accelerator, where the thread spins "
    "while it waits for the device, and so every rank of a busy machine has such a wait.")
GPU_WORK = _metric("training.gpu.work", "gauge", "s", "one for each rank",
    "The GPU's time for one piece of work that has no wait in it, by training.gpu.work.kind and "
    "training.gpu.work.shapes. It is the mean of the last 32 sampled steps, without the slowest quarter. At most 6 "
    "series at a time, and only in a job of several ranks.")
REPLICA_CHECKSUM = _metric("training.replica.checksum", "gauge", "", "one for each rank",
    "A sum over a sample of DDP's weights, by training.replica.group and training.replica.part.")
REPLICA_POSITION = _metric("training.replica.position", "gauge", "", "one for each rank",
    "When the checksum was taken, by the counts of updates and collectives. Compare checksums only where it is equal.")
COLLECTIVES_ISSUED = _metric("training.collective.issued", "gauge", "{collective}", "one for each rank",
    "How many collectives the rank has issued, by training.collective.group. Only while it stands still.")
COLLECTIVES_CHECKSUM = _metric("training.collective.checksum", "gauge", "", "one for each rank",
    "A checksum of the names and sizes of the latest of those. Compare it only where the count is equal.")
JOINING_RANK = _metric("training.rendezvous.rank", "gauge", "{rank}", "one for each rank",
    "The rank's own number, while it waits in `init_process_group`. From these the rules tell which is missing.")
LOSS = _metric("training.loss", "gauge", "", "mean", "The latest step's loss. Absent while it is not finite.")
LOSS_SCALE = _metric("training.loss_scale", "gauge", "", "mean", "The gradient scaler's factor in the latest step.")
GRADIENT_NORM = _metric("training.gradient_norm", "gauge", "", "mean",
    "The latest gradient norm that the script computed, before clipping. If it computes none, that of the latest "
    "sampled step; then absent for a sharded model.")
MISTAKE_STEP = _metric("training.mistake.step", "gauge", "{step}", "minimum",
    "The step at which a [silent mistake](mistakes.md) began, by training.mistake.kind. Absent with none.")
SPEED_FINDING_STEP = _metric("training.speed_finding.step", "gauge", "{step}", "minimum",
    "The step at which a [cause of a slow run](speed.md) began or was first seen, by training.speed_finding.kind. "
    "Absent with none.")
RECOMPILATIONS = _metric("training.recompilations", "counter", "{compilation}", "maximum",
    "Times that a function was compiled again. Only while this rank has the finding compile_bound.")
LEARNING_RATE = _metric("training.learning_rate", "gauge", "", "mean",
    "The rate used by the latest update, by training.optimizer.index and training.optimizer.group.")
SCALAR = _metric("training.scalar", "gauge", "", "mean", "Any other logged number, by training.scalar.name.")
STEP_THROUGHPUT = _metric("training.step.throughput", "gauge", "{step}/s", "mean",
    "Steps a second over recent steps, warm-up left out.")
SAMPLE_THROUGHPUT = _metric("training.sample.throughput", "gauge", "{sample}/s", "sum",
    "Samples a second over recent steps.")
TOKEN_THROUGHPUT = _metric("training.token.throughput", "gauge", "{token}/s", "sum",
    "Tokens a second over recent steps.")
GENERATED_TOKEN_THROUGHPUT = _metric("training.generated_token.throughput", "gauge", "{token}/s", "sum",
    "Generated tokens a second over recent steps.")
FLOP_THROUGHPUT = _metric("training.flop.throughput", "gauge", "{flop}/s", "sum",
    "Model FLOPs a second over recent steps.")
MFU = _metric("training.mfu", "gauge", "1", "mean",
    "FLOP throughput over the dense peak of this rank's devices. Withdrawn if it is over 1.")
HFU = _metric("training.hfu", "gauge", "1", "mean",
    "Hardware FLOPs utilisation: MFU with recomputation counted in. Only if a `TransformerFlops` declares any.")
RUN_STATUS = _metric("training.run.status", "updowncounter", "{run}", "maximum",
    "0 or 1 for each training.run.state.")
RUN_INFO = _metric("training.run.info", "updowncounter", "{run}", "one for each rank",
    "Always 1. Its attributes describe the run.")
RUN_CONDITION = _metric("training.run.condition", "gauge", "{step}", "one for each rank",
    "The latest step's number, while this rank is in one of the [conditions](#conditions). Absent otherwise.")
RUN_STEP = _metric("training.run.step", "gauge", "{step}", "maximum", "The latest step's number.")
PLANNED_STEPS = _metric("training.run.planned_steps", "gauge", "{step}", "maximum",
    "The step number at which the run will end. Withdrawn if the run proves it wrong.")
ELAPSED_TIME = _metric("training.run.elapsed_time", "gauge", "s", "maximum", "Time since the run began.")
IDLE_TIME = _metric("training.run.idle_time", "gauge", "s", "maximum",
    "Time since the last progress of any kind. Keeps growing while the loop hangs.")
STALL_THRESHOLD = _metric("training.run.stall_threshold", "gauge", "s", "maximum",
    "The idle time that counts as a stall in the present phase. Absent once the script has left its training loop.")
REMAINING_TIME = _metric("training.run.remaining_time", "gauge", "s", "maximum",
    "The ETA, with the evaluations and checkpoints still to come.")
EPOCH_REMAINING_TIME = _metric("training.epoch.remaining_time", "gauge", "s", "maximum",
    "Time left in the epoch under way.")
TIME_TO_LIMIT = _metric("training.run.time_to_limit", "gauge", "s", "maximum", "Time until Slurm ends the job.")
DEVICE_TIME = _metric("training.device_time", "counter", "s", "sum",
    "Elapsed time multiplied by the number of this rank's devices. Divide by 3,600 for device-hours.")
PROJECTED_DEVICE_TIME = _metric("training.run.projected_device_time", "gauge", "s", "sum",
    "Device time at the planned end.")
COST = _metric("training.cost", "counter", "{money}", "sum", "Device time so far, at the hourly price.")
PROJECTED_COST = _metric("training.run.projected_cost", "gauge", "{money}", "sum", "Cost at the planned end.")
CHECKPOINT_AGE = _metric("training.checkpoint.age", "gauge", "s", "minimum",
    "Time since the last successful save ended.")
RESUME_STEP = _metric("training.checkpoint.resume_step", "gauge", "{step}", "maximum",
    "The step of the latest good checkpoint that this rank has saved or loaded. Has training.checkpoint.pattern. "
    "It is for live alerts, and is not replayed.")
CHECKPOINT_SIZE = _metric("training.checkpoint.size", "gauge", "By", "maximum", "Size of the last successful save.")
MEMORY_ALLOCATED = _metric("training.memory.allocated", "gauge", "By", "sum",
    "Device memory that tensors hold at the end of a step.")
MEMORY_RESERVED = _metric("training.memory.reserved", "gauge", "By", "sum",
    "Device memory that the framework's allocator holds.")
MEMORY_PEAK = _metric("training.memory.peak", "gauge", "By", "maximum",
    "The most device memory that tensors have held, since the start or since the script reset the peak.")
DEVICE_MEMORY = MEMORY_ALLOCATED, MEMORY_RESERVED, MEMORY_PEAK
MODEL_MEMORY = _metric("training.model.memory.usage", "gauge", "By", "sum",
    "Memory by training.model.memory.part, as last read. Has training.model.memory.place. "
    "Only while this rank has the finding memory_leak.")
TELEMETRY_TIME = _metric("training.telemetry.time", "counter", "s", "mean",
    "Time in this package's hooks and threads: a half to two thirds of what it costs. It leaves out the SDK's export "
    "threads, the wrappers' own frames, and the time that the script takes to fill the CPU's caches again.")
PROCESS_MEMORY = _metric("training.process.memory.usage", "gauge", "By", "sum",
    "This rank's resident memory, without its loader workers'.")
PROCESS_CPU_TIME = _metric("training.process.cpu.time", "counter", "s", "sum",
    "CPU time of this rank's process since it started, without its loader workers'.")
LOADER_MEMORY = _metric("training.loader.memory.usage", "gauge", "By", "sum",
    "Memory of this rank's loader workers, with shared pages counted once. Absent with no workers.")
HOST_MEMORY_AVAILABLE = _metric("training.host.memory.available", "gauge", "By", _PER_HOST,
    "Host memory that the job can still allocate, within its control group's limit and without swapping.")
HOST_MEMORY_LIMIT = _metric("training.host.memory.limit", "gauge", "By", _PER_HOST,
    "The memory limit of the job's control group, or else the size of the machine's memory.")
HOST_CPU_UTILIZATION = _metric("training.host.cpu.utilization", "gauge", "1", _PER_HOST,
    "Busy share of the job's CPUs since the last reading. Its CPUs are its quota, or else the cores it may use.")
GPU_UTILIZATION = _metric("hw.gpu.utilization", "gauge", "1", _PER_GPU, "Share of time with a kernel running.")
GPU_MEMORY_USAGE = _metric("hw.gpu.memory.usage", "updowncounter", "By", _PER_GPU,
    "GPU memory in use, by all processes.")
GPU_MEMORY_LIMIT = _metric("hw.gpu.memory.limit", "updowncounter", "By", _PER_GPU, "Size of the GPU's memory.")
POWER = _metric("hw.power", "gauge", "W", _PER_GPU, "The GPU's power draw.")
ENERGY = _metric("hw.energy", "counter", "J", _PER_GPU, "Energy used by the GPU since the first step.")
TEMPERATURE = _metric("hw.temperature", "gauge", "Cel", _PER_GPU, "The GPU's temperature.")
HW_ERRORS = _metric("hw.errors", "counter", "{error}", _PER_GPU,
    "The GPU's memory errors since the first step, by error.type.")
GPU_XID_ERRORS = _metric("training.gpu.xid_errors", "counter", "{error}", _PER_GPU,
    "The driver's Xid errors since the first step, by training.gpu.xid. Absent with none.")
HW_STATUS = _metric("hw.status", "updowncounter", "1", _PER_GPU, "0 or 1 for each hw.state.")
GPU_CLOCK = _metric("training.gpu.clock", "gauge", "Hz", _PER_GPU, "The GPU's clocks, by training.gpu.clock.domain.")
GPU_THROTTLED = _metric("training.gpu.throttled", "gauge", "", _PER_GPU,
    "1 while the clocks are held down, else 0, for each training.gpu.throttle.reason.")

RUN_SPAN = _named(SPANS, "training.run",
    "The whole run, with its state, info, totals and hyperparameters. Status Error if it failed.")
PART_SPAN = _named(SPANS, "training.run.part",
    "The root of each further trace of a long run, linked to the run's span.")
LAUNCH_SPAN = _named(SPANS, "training.launch",
    "A Ray trainer's `fit`, on the driver: the parent of its workers' runs. It has the run's name, and no id or rank.")
STAGE_SPAN = _named(SPANS, "training.stage", "One stage of a pipeline, with its name. It holds its epochs.")
EPOCH_SPAN = _named(SPANS, "training.epoch",
    "One pass over the training data, with its number, steps, mean loss and reduced scalars.")
STEP_SPAN = _named(SPANS, "training.step",
    "One step, with its number, loss, samples, tokens and phase times. "
    "Status Error for an exception or a non-finite loss.")
EVALUATION_SPAN = _named(SPANS, "training.evaluation", "One evaluation, with the number of the step before it.")
CHECKPOINT_SPAN = _named(SPANS, "training.checkpoint",
    "One save or load, with its operation, path, size and the number of the step before it.")

START_EVENT = _named(EVENTS, "training.run.start", "The run has reached its first step, or has ended before it.")
END_EVENT = _named(EVENTS, "training.run.end",
    "The run is over. Has its state and, where known, training.run.stop_reason, error.type and process.exit.code.")
NONFINITE_EVENT = _named(EVENTS, "training.nonfinite",
    "The loss, or the watched value in training.scalar.name, has turned NaN or infinite. "
    "Has the last good checkpoint's path and step, and what is known of its origin and its batch.")
SPIKE_EVENT = _named(EVENTS, "training.loss_spike",
    "The loss has jumped. Has training.loss, training.usual_loss and training.batch.samples.")
MISTAKE_EVENT = _named(EVENTS, "training.mistake",
    "A silent mistake was found. Has training.mistake.kind and training.mistake.location. Not an anomaly.")
STALL_EVENT = _named(EVENTS, "training.stall",
    "The run has stopped making progress. Has the phase, the idle time, the threshold and code.stacktrace.")
PEER_WAIT_EVENT = _named(EVENTS, "training.peer_wait",
    "This rank has waited for others past the stall threshold. Has the phase and the collective. Not an anomaly.")
MEMORY_GROWTH_EVENT = _named(EVENTS, "training.memory_growth",
    "The job's memory is growing towards its limit. Has the available memory and the limit.")
SLOWED_DOWN_EVENT = _named(EVENTS, "training.slowed_down",
    "The steps have become slower, and stayed so. Once in a run, as are the next three. None of them is an anomaly.")
COMPILE_BOUND_EVENT = _named(EVENTS, "training.compile_bound", "Compilation goes on, and takes much of the time.")
IMBALANCED_EVENT = _named(EVENTS, "training.imbalanced",
    "This rank waits for others in the steps in which it has less work. Only the report finds unequal stages.")
MEMORY_LEAK_EVENT = _named(EVENTS, "training.memory_leak", "Memory grows steadily with the steps.")
SPEED_EVENTS = SLOWED_DOWN_EVENT, COMPILE_BOUND_EVENT, IMBALANCED_EVENT, MEMORY_LEAK_EVENT
PROFILE_EVENT = _named(EVENTS, "training.profile",
    "A profile that begins at this step has been written. Has its path, its trigger and what it shows.")
OUT_OF_MEMORY_EVENT = _named(EVENTS, "training.out_of_memory",
    "An allocation has failed. Has exception.message and the memory figures, under their metrics' names. "
    "With PyTorch, also training.memory.<part> and training.batch.shapes.")
GPU_FAULT_EVENT = _named(EVENTS, "training.gpu_fault",
    "A GPU is lost or throttled, or has had an uncorrected error or an Xid that is not harmless. Has hw.id and "
    "training.gpu.fault, and the Xid or the throttling's reason and duration.")

RUN_ID = _attribute("training.run.id", "On everything. Different for every launch.")
RUN_NAME = _attribute("training.run.name", "On everything. Stable across restarts.")
RANK = _attribute("training.rank", "On everything. The global rank; 0 in a single process.")
RUN_STATE = _attribute("training.run.state", "One of " + ", ".join(STATES) + ".")
RUN_PART = _attribute("training.run.part.number", "Which of the run's traces this is, from 2.")
PHASE_NAME = _attribute("training.phase.name", "One of " + ", ".join(phases.NAMES) + ".")
STEP_NUMBER = _attribute("training.step.number", "Counts from 1, and goes on after a resume that restores a count.")
STEP_COUNT = _attribute("training.step.count",
    "On step spans and events, where several steps run as one. The step number is the last one's.")
STAGE_NAME = _attribute("training.stage.name", "As the framework names it.")
STOP_REASON = _attribute("training.run.stop_reason",
    "Why a trainer stopped before its planned end: early_stopping, max_time or requested.")
MICRO_STEPS = _attribute("training.step.micro_steps", "Backward passes in the step.")
STEP_PHASE = _attribute("training.step.time.<phase>", "Seconds of the step spent in that phase.")
STEP_PEER_WAIT = _attribute("training.step.peer_wait", "Seconds of the step spent waiting for other ranks.")
COLLECTIVE_NAME = _attribute("training.collective.name", "Such as all_reduce or barrier.")
COLLECTIVE_SEQUENCE = _attribute("training.collective.sequence", "The collective's number in its process group.")
COLLECTIVE_GROUP = _attribute("training.collective.group",
    "PyTorch's name for the process group, and its lowest rank. The 16 busiest.")
WAITS = _attribute("training.condition.waits",
    "Whether the rank waits for others, where the condition's name does not say: yes; likely, in a call that waits for "
    "its device; or maybe, where a wait would not be seen.")
NEIGHBOUR_GONE = _attribute("training.condition.neighbour_gone",
    "yes, where collectives are queued and a process that was launched beside the rank has ended.")
OVERDUE = _attribute("training.condition.overdue", "yes, once the standstill has lasted long enough for a page.")
CONDITION_NAME = _attribute("training.condition.name", "One of the [conditions](#conditions).")
AFTER_LOOP = _attribute("training.condition.after_loop", "yes, where the script has gone on from its training loop.")
LOCATION = _attribute("training.condition.location", "The script's own line, where the rank is stuck or has failed.")
PEER_GROUP = _attribute("training.peer_group", "Equal for ranks that do the same work, and so can be compared.")
TIMED_WAITS = _attribute("training.timed_waits", "Which of the waits for other ranks are timed: all, some or none.")
WAIT_FREE = _attribute("training.wait_free",
    "On training.step.work on a GPU: yes, for a phase in which no timed step has had a collective.")
REPLICA_GROUP = _attribute("training.replica.group", "The lowest of the ranks that should share their weights.")
REPLICA_PART = _attribute("training.replica.part", "Which half of the sampled weights: 0 or 1.")
EPOCH_NUMBER = _attribute("training.epoch.number", "Counts from 1 in each run.")
MEAN_LOSS = _attribute("training.epoch.mean_loss", "Mean of the losses of the epoch's steps.")
EPOCH_SCALAR = _attribute("training.scalar.<name>", "A value logged with a reduction, over this epoch.")
HYPERPARAMETER = _attribute("training.hyperparameter.<name>",
    "From `init`, the trainer, the optimizers' groups and the script's options. The first 100.")
COMMIT = _attribute("vcs.ref.head.revision", "On rank 0's run span: the git commit of the script's folder.")
DIRTY = _attribute("training.code.dirty", "On rank 0's run span: whether the working tree differed from that commit.")
VERSION = _attribute("training.version.<package>", "On rank 0's run span: the release of Python, or of a framework.")
OPERATION = _attribute("training.checkpoint.operation", "save or load.")
PATH = _attribute("training.checkpoint.path", "The absolute path, or a URL less its credentials and query.")
CHECKPOINT_PATTERN = _attribute("training.checkpoint.pattern",
    "The checkpoint's path, with what changes from save to save left open, so that a save makes no new series.")
CHECKPOINT_STEP = _attribute("training.checkpoint.step.number", "The step after which that checkpoint was saved.")
PROFILE_PATH = _attribute("training.profile.path", "The Chrome trace that a step is in, on that rank's machine.")
PROFILE_TRIGGER = _attribute("training.profile.trigger", "step, signal or slow.")
PROFILE_OPERATOR = _attribute("training.profile.operator.<name>",
    "The share of the profiled time in each of the five largest operators: the device's time, if there is a device.")
PROFILE_IDLE = _attribute("training.profile.device_idle", "The share of that time in which no kernel ran.")
PROFILE_SYNCS = _attribute("training.profile.syncs.<name>", "How often that operator waited for the device.")
MEMORY_PART = _attribute("training.memory.<part>", "Bytes in weights, gradients or optimizer_state.")
BATCH_SHAPES = _attribute("training.batch.shapes", "The shapes of the latest inputs to the model.")
NONFINITE_VALUE = _attribute("training.nonfinite.value", "nan, inf or -inf.")
ORIGIN_SOURCE = _attribute("training.origin.source", "What went bad first: input, activation, gradient or weight.")
ORIGIN_MODULE = _attribute("training.origin.module", "The module in which that was.")
ORIGIN_AFTER = _attribute("training.origin.after_module",
    "In its place, for an operator with no weights: the nearest module before it that has some.")
ORIGIN_OPERATION = _attribute("training.origin.operation", "The operator that made the value, such as log.")
ORIGIN_SAMPLES = _attribute("training.origin.samples", "The dataset's indices of the bad rows, with commas between.")
BATCH_SAMPLES = _attribute("training.batch.samples", "The same for the whole batch, if it has at most 1,024.")
MISTAKE_KIND = _attribute("training.mistake.kind", "One of " + ", ".join(mistakes.KINDS) + ".")
MISTAKE_LOCATION = _attribute("training.mistake.location", "The script's line near which the remedy belongs.")
SPEED_FINDING_KIND = _attribute("training.speed_finding.kind",
    "One of " + ", ".join(each.removeprefix("training.") for each in SPEED_EVENTS) + ".")
MODEL_MEMORY_PART = _attribute("training.model.memory.part", "weights, gradients or optimizer_state.")
MODEL_MEMORY_PLACE = _attribute("training.model.memory.place", "device or host: where the weights are.")
USUAL_LOSS = _attribute("training.usual_loss", "The median of the latest losses before a spike.")
STACK = _attribute("code.stacktrace",
    "The training thread's files, lines and functions, innermost last, and then those of a worker that it waits for.")
MESSAGE = _attribute("exception.message", "What the allocator said.")
EXIT_CODE = _attribute("process.exit.code", "The number given to `sys.exit`, if that ended the run.")
OPTIMIZER_INDEX = _attribute("training.optimizer.index", "From 0, in order of first update. The first 4.")
OPTIMIZER_GROUP = _attribute("training.optimizer.group", "The parameter group, from 0. The first 8, and 16 in all.")
SCALAR_NAME = _attribute("training.scalar.name", "A logged name. At most 240, of which 40 are for validation.")
HOST = _attribute("host.name", "Info: the machine's name; in a pod, `NODE_NAME` if that is set.")
FRAMEWORK = _attribute("training.framework", "Info: the adapter's name, such as torch, jax, lightning or megatron.")
WORLD_SIZE = _attribute("training.world_size", "Info: the number of ranks.")
LOCAL_RANK = _attribute("training.local_rank", "Info: the rank on this machine.")
NODE_RANK = _attribute("training.node_rank", "Info: the machine's number in the job.")
RESTARTS = _attribute("training.restart_count", "Info: restarts so far, by torchrun's count or else Slurm's.")
ROLE_DATA = _attribute("training.role.data", "Info: which replica of a split model the rank belongs to, from 0.")
ROLE_PIPELINE = _attribute("training.role.pipeline", "Info: its index among the ranks of its pipeline.")
ROLE_TENSOR = _attribute("training.role.tensor", "Info: its index among its tensor-parallel ranks.")
ROLE_CONTEXT = _attribute("training.role.context", "Info: its index among its context-parallel ranks.")
ROLE_NAME = _attribute("training.role.name", "Info: what a Ray actor is in its job, such as the name of its class.")
PIPELINE_SIZE = _attribute("training.pipeline.size", "Info: the number of ranks in its pipeline.")
DEVICE_NAME = _attribute("training.device.name", "Info: the device that holds the model.")
PARAMETERS = _attribute("training.parameters", "Info: parameters of the models being trained.")
TRAINABLE_PARAMETERS = _attribute("training.trainable_parameters", "Info: parameters that have needed a gradient.")
CURRENCY = _attribute("training.currency", "Info: the currency of the cost, where there is a price.")
JOB_ID = _attribute("training.job.id", "Info: the setting, the Slurm job, or the Ray job of an actor.")
JOB_KEY = _attribute("training.job.key", "Info: the same for a run and its restarts, and for no other job's.")
JOB_ATTEMPT = _attribute("training.job.attempt", "Info: first, later, or unknown where nothing counts the restarts.")
RESTARTS_LEFT = _attribute("training.job.restarts_left", "Info: how many more restarts torchrun allows.")
JOB_ARRAY_ID = _attribute("training.job.array.id", "Info: the Slurm job array.")
JOB_ARRAY_TASK = _attribute("training.job.array.task", "Info: the job's index in that array.")
JOB_PARTITION = _attribute("training.job.partition", "Info: the Slurm partition.")
JOB_ACCOUNT = _attribute("training.job.account", "Info: the Slurm account.")
JOB_USER = _attribute("training.job.user", "Info: the Slurm user.")
NAMESPACE = _attribute("k8s.namespace.name", "Info: the pod's namespace.")
TEAM = _attribute("training.team", "Info: from the setting.")
OWNER = _attribute("training.owner", "Info: the team, else the user, else the namespace.")
OWNERS = OWNER, TEAM, JOB_USER, JOB_ACCOUNT, JOB_PARTITION, NAMESPACE  # that use can be summed by
RECORD_FOLDER = _attribute("training.record.folder", "Info: the folder of the run's record, on this rank's machine.")
EXPORT_INTERVAL = _attribute("training.export_interval",
    "Info: whole seconds between two exports of the metrics; 0 if they are only scraped.")
SOURCE = _attribute("training.source.<figure>",
    "Info: where loss, samples, tokens, flops, planned_steps and start_step came from; and steps, with no optimizer.")
ESTIMATES = _attribute("training.estimates", "Info: the figures that are only estimates, separated by commas.")
WITHDRAWN = _attribute("training.withdrawn.<figure>", "Info: why a figure that failed a check is absent.")
ERROR_TYPE = _attribute("error.type",
    "On a failed span or a condition: the exception's class, the signal's name, or nonfinite_loss. "
    "On hw.errors: corrected or uncorrected.")
HW_ID = _attribute("hw.id", "The GPU's UUID.")
HW_NAME = _attribute("hw.name", "The GPU's name.")
HW_TYPE = _attribute("hw.type", "Always gpu.")
HW_STATE = _attribute("hw.state", "ok; degraded after an uncorrected memory error; failed while NVML has lost the GPU.")
XID = _attribute("training.gpu.xid", "The error's number in NVIDIA's catalogue.")
GPU_FAULT = _attribute("training.gpu.fault", "One of " + ", ".join(GPU_FAULTS) + ".")
WORK_KIND = _attribute("training.gpu.work.kind", "layer, graph (a compiled one) or optimizer.")
WORK_SHAPES = _attribute("training.gpu.work.shapes", "A digest of the work's shapes. Compare only where it is equal.")
THROTTLE_DURATION = _attribute("training.gpu.throttle.duration", "Seconds for which the GPU has been throttled so far.")
CLOCK_DOMAIN = _attribute("training.gpu.clock.domain", "sm or memory.")
THROTTLE_REASON = _attribute("training.gpu.throttle.reason",
    "power (at its cap, as is usual under load), thermal, power_brake, or hardware (any slowdown by half or more).")
# fmt: on


def bounds_of(histogram: Metric) -> tuple[float, ...]:
    return STEP_BUCKETS if histogram is STEP_DURATION else RARE_BUCKETS


def filled(template: str, name: str) -> str:
    """The attribute that a template such as `training.scalar.<name>` gives for this name."""
    return template[: template.index("<")] + name
