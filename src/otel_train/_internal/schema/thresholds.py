"""The numbers that decide when something is wrong with a run, each with its reason.

The live detectors, the report and the Prometheus rules all read them here. After a change, run `make rules` and
`make dashboards`, and update the numbers that the pages in docs/ quote (alerts, command, culprits, measuring, trouble),
and those in the catalog's conditions.
"""

# While the run trains.
WARM_UP_STEPS = 5  # the first steps compile and fill caches, so speeds leave them out
STALL_MIN_SECONDS = 8.0  # a shorter gap may be a garbage collection or a loader starting its workers
STALL_STEP_FACTOR = 10.0  # times the typical step: far outside the noise of step times
STALL_LONG_SECONDS = 300.0  # a first step, an evaluation or a checkpoint may well take minutes
STALL_COMPILING_SECONDS = 1800.0  # while a compiler uses the CPU: a large model may take a quarter of an hour
STALL_PAUSE_FACTOR = 3.0  # times the longest evaluation or checkpoint so far, since these vary
STALL_RECURRING_FACTOR = 2.0  # times a gap that has come twice, which is probably how the script works
STANDSTILL_SHARE = 0.5  # of the stall threshold: from here on a rank records what it is doing, ahead of any verdict
EARLY_SECONDS, EARLY_STEPS = 1.5, 3.0  # a rank with queued collectives says so this soon: a watchdog may soon abort it
IDLE_PAGE_SECONDS = 120.0  # a rank that does nothing for less may be waiting for storage, and nobody need get up
BUSY_CPU_SHARE = 0.02  # a thread that uses less is blocked, and one that polls uses less
MEMORY_LEFT_SHARE = 0.2  # of the limit: with less left, growth is worth a warning
MEMORY_GROWTH_SHARE = 0.05  # of the limit: the allocator's own ups and downs are smaller
SPIKE_MIN_RISE = 0.2  # of the usual loss, so that a very smooth curve's small bumps are not spikes
DIVERGED_FACTOR = 2.0  # times the best level so far: an epoch's or a shard's ups and downs are smaller
DIVERGED_LEAST_SHARE = 0.05  # of the progress since the start must be undone: a loss near 0 doubles for no reason
DIVERGED_SHARE = 1 / 3  # of that progress: a warm restart usually undoes less
DIVERGED_MIN_STEPS = 20  # that such a rise must last: fewer may be a few bad batches
DIVERGED_MILD_STEPS, DIVERGED_MILD_RUN_SHARE = 100, 0.1  # that a smaller rise must last, with no sign of falling
DIVERGED_RESTART_RUN_SHARE = 0.5  # the same after the learning rate has jumped: a restart's period often doubles
EXPLODED_FACTOR = 100.0  # times the first losses: three in a row are enough
EXPLODED_ANY_LOSS_FACTOR = 1e6  # the same for a loss that is no measure of progress, or times 1 if that is more
RESTART_FACTOR = 2.0  # by which a learning rate rises in one step only at a restart
THROTTLED_MIN_SECONDS = 10.0  # a GPU also slows for a moment when it changes its power state
SLOW_STEP_FACTOR = 3.0  # times the typical step: slow enough to deserve a span of its own
SLOW_STEP_MIN_SECONDS = 0.05  # the operating system alone can delay a step by less

# In the report and in the alerts.
STRAGGLER_PHASES = ("data", "forward", "other")  # a rank's own work, tried in this order; in `backward` it waits
STRAGGLER_BASELINE = 0.25  # ranks are compared with this quantile, which is still healthy when many are slow
STRAGGLER_SHARE = 0.15  # of a step, above the baseline: healthy ranks differ by less
STRAGGLER_MIN_SECONDS = 0.001  # a step, above the baseline: in very short steps less is noise
STRAGGLER_MAX_RANKS = 0.5  # if more of the ranks are slow outside `data`, they are waiting for the rest
STRAGGLER_PEER_WAIT = 0.5  # of an excess must show as the peers' longer wait, or it may be a wait itself
INPUT_BOUND_SHARE = 0.3  # spent waiting for data on every rank: a faster loader would clearly pay
STRAGGLER_TIMED_SHARE = 0.1  # of a step, where waits are timed: a slowdown of 20% makes 17%, and noise must not hide it
STRAGGLER_MIN_WINDOWS = 4  # of steps
STRAGGLER_MIN_STEPS = 14  # of two ranks, one may get all the long batches of fewer steps by chance
STRAGGLER_HICCUPS = 2  # the worst windows are left out, so that a hiccup is no straggler
STRAGGLER_NOISE_FACTOR = 6.0  # standard errors: chance does not get there in any stretch of any of a thousand ranks
MAD_TO_SIGMA = 1.4826  # for a normal distribution
SLOW_GPU_SHARE = 0.1  # longer than its peers for the same work: healthy GPUs differ by a few percent
SLOW_GPU_SPREAD_A_SAMPLE = 0.005  # few samples must agree more closely, or their mean could be 10% off by chance
SLOW_GPU_MIN_SAMPLES = 5  # so that the quartiles leave out the quickest and the slowest
SLOW_GPU_SPREAD = 0.2  # between those quartiles: work that varies more says little of the GPU
# By NVIDIA's Xid catalogue. The first need no action, as with 63, a repaired row of memory, or only report on another.
_IGNORED_XIDS = 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 154, 157, *range(160, 166)
_PROGRAMS_XIDS = 11, 13, 25, 31, 32, 45, 68, 69, 80  # the catalogue, or NVIDIA's device plugin, points to the program
HARMLESS_XIDS = tuple(sorted(_IGNORED_XIDS + _PROGRAMS_XIDS))
RECENT_MINUTES = 10  # that a one-off event counts as news: its alert stays up, and it may explain a hang or a death
REPLICA_TOLERANCE = 1e-4  # relative: two kinds of processor round an update differently
NOT_LEARNING_SHARE = 0.5  # of the steps
NOT_LEARNING_MIN_STEPS = 20  # a scaler may skip 16 while it finds its scale
NOT_LEARNING_LAST_SHARE = 0.1  # of the steps, for a last stretch: a schedule may well end a few steps before the run
UNREWARDED_MIN_STEPS = 200  # with no gradient after rollouts, where rewards may be rare
VANISHED_RATE_SHARE = 1e-8  # of the highest learning rate so far: a 32-bit weight no longer moves
MISTAKE_PATIENCE_SECONDS = 30.0  # before a run that goes on is told of what may yet pass, such as a rate of 0
UNTRAINED_MIN_STEPS = 50  # the same for weights with no gradient, whose loss may be left out of most steps
CARRIED_OVER_UPDATES = 3  # a first update may use a gradient from a dry run
WRONG_MODE_UPDATES = 10  # in a row
RESUMED_RATE_TOLERANCE = 0.1  # relative: the saved rate may be that of a step earlier or later
FIRST_BATCHES = 8  # steps whose inputs are compared between ranks and between attempts
STOPPED_EARLY_SHARE = 0.9  # of the planned steps: a dropped last batch, or a plan that is rounded up, costs less
GC_BOUND_SHARE = 0.15  # of the steps' time
CPU_STARVED_SHARE = 0.3  # the same
SLOWDOWN_SHARE = 0.2  # of a step, that going back to the earlier speed would save: a shared machine drifts by less
SLOWDOWN_MIN_STEPS, SLOWDOWN_MIN_SECONDS = 20, 5.0  # that it must last
SLOWDOWN_RUN_SHARE = 0.1  # the same, of the time so far, unless it has lasted `RECENT_MINUTES`
COMPILE_BOUND_SHARE = 0.15  # of the steps' time
COMPILE_BOUND_MIN_WINDOWS = 3  # of steps, with a compilation: an evaluation and a short last batch each bring one
IMBALANCE_SHARE = 0.15  # of a step: the operating system's jitter costs less
IMBALANCE_MIN_SECONDS, IMBALANCE_MIN_STEPS = 0.003, 30  # lost in a step, and the steps compared
LEAK_MIN_BYTES, LEAK_SHARE, LEAK_MIN_STEPS = 2**26, 0.05, 30  # of growth: an allocator's own creep is smaller
HOT_LINES_MIN_SECONDS = 1.5  # sampled: fewer samples could be 10 points off
HOT_LINE_TOLERANCE = 0.1  # of a step: on a GPU, a line whose share is less certain is left out
HOT_LINE_LEAST_SHARE, HOT_LINE_SHOWN_SHARE, HOT_LINE_LARGE_SHARE = 0.01, 0.05, 0.3  # in JSON, in text, in a verdict

# In the report only.
FRAGMENTED_SHARE = 0.05  # of a device, reserved and unused: with less, the device is simply full
STRAGGLER_MIN_LOST_SECONDS = 0.25  # for a rank that is slow in only a part of the run
GC_BOUND_MIN_SECONDS = 0.75  # in all: more than a few full collections
CPU_STARVED_MIN_SECONDS = 3.0  # in all: a passing neighbour costs less
CHECKPOINT_BOUND_SHARE = 0.15  # of the training's time: saving less often would clearly pay
THROTTLED_SHARE, THROTTLED_LONG_SECONDS = 0.05, 300.0  # of the run, or in all: less throttling is only listed
STALLED_SHARE = 0.05  # of the run: stalls that ended and cost less are only listed
ABORT_AFTER_DEATH_SECONDS = 120.0  # NCCL's watchdog ends the peers of a dead rank within about a minute
STOPPING_SECONDS = 30.0  # from SIGTERM to SIGKILL, under torchrun and by Slurm's default
SILENT_SECONDS = 120.0  # with no write, a rank counts as gone; a network file system may show a write a minute late

# In the alerts only. Of each pair, the first is for ranks that export every 15 s or less, the second for once a minute.
LOST_SECONDS = 75, 180  # with no export: several may be late or lost
DEAD_SECONDS = 30, 75  # after one rank's end: by then any other has exported its own, or a sign of life
FROZEN_SECONDS = 20, 75  # with no export, while a rank that waits for it goes on exporting
FAILED_SECONDS = 15  # after one rank's end: by then the others have had their launcher's signal and exported
STALL_GRACE_SECONDS = 12  # past the threshold: a stall that ends sooner wakes nobody
RESTART_MINUTES = 2  # that a failure waits for a restart which torchrun is known to have left
HOLD_HOURS = 12  # that the alert for a dead run stays up: through a night
MEMORY_MINUTES = 30  # that a rank which has stopped exporting is remembered
CRASH_LOOP_FAILURES, CRASH_LOOP_MINUTES = 3, 60  # two may be bad luck
STRAGGLER_MIN_STEPPING = 0.25  # of the rules' window must be spent in steps, or there are too few to compare
STRAGGLER_PAUSED_SHARE = 0.02  # of that window: if a rank pauses for longer, its peers may be waiting for that
THROUGHPUT_DROP_RATIO = 0.7  # of the median speed: ordinary variation stays above this
THROUGHPUT_BASELINE_MINUTES = 60  # long enough that a slowdown does not become the median before it is reported
CHECKPOINT_OVERDUE_MINUTES = 60  # losing less work than this is not worth an alert
CHECKPOINT_OVERDUE_FACTOR = 3  # times the run's usual interval, so that a run that saves rarely is left alone
FIRST_CHECKPOINT_MINUTES = 360  # a shorter run may have no need to save
GPU_HOT_CELSIUS = 85  # close to where data-centre GPUs lower their clocks

LAYER_GROWTH_FACTOR = 10.0  # times its usual gradient norm: one batch differs from the next by less
OVERFITTING_SHARE = 0.02  # by which validation must have worsened, and the training loss have fallen

FIRST_STEPS = 100  # each is reported by itself, with a span. Later steps are sampled
