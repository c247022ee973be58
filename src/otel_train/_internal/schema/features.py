"""The features that rely on a framework's private names, which any release may remove.

A missing name switches off its own feature, and those that would report wrong figures without that one. Hooks ask
`is_available` before they use the names. `otel-train doctor` checks the whole table.
"""

from __future__ import annotations

import importlib
import inspect
from typing import Any, NamedTuple

from otel_train._internal.util.diagnostics import warn_once


class Feature(NamedTuple):
    lost: str  # what the user goes without
    names: tuple[str, ...]  # each is "module:attribute.path". Of "module:a|b", either will do
    needs: tuple[Feature, ...] = ()

    @property
    def package(self) -> str:
        return self.names[0].partition(":")[0].partition(".")[0]


TABLE: list[Feature] = []


def _feature(lost: str, names: dict[str, str], *needs: Feature) -> Feature:
    """`names` gives, for each module, the attributes that are needed, with spaces between them."""
    TABLE.append(Feature(lost, tuple(f"{module}:{name}" for module in names for name in names[module].split()), needs))
    return TABLE[-1]


# PyTorch. Counting steps takes only public names.

COMPILED_SCRIPTS = _feature(
    "all the PyTorch hooks, once the script calls torch.compile",
    {
        "torch._C": "_dynamo.eval_frame.set_eval_frame"
        " _dynamo.eval_frame.skip_code|_dynamo.eval_frame.set_code_exec_strategy"
        " _dynamo.eval_frame.skip_code|_dynamo.eval_frame._FrameExecStrategy"
        " _dynamo.eval_frame.skip_code|_dynamo.eval_frame._FrameAction",
        "torch._compile": "_disable_dynamo",
    },
)
TENSOR_VALUES = _feature(
    "the loss, the gradient norm and other values held in tensors",
    {
        "torch._C": "DisableTorchFunction _is_torch_function_mode_enabled _len_torch_dispatch_stack",
        "torch.utils._python_dispatch": "_disable_current_modes",
    },
)
SUBCLASS_VALUES = _feature(
    "values held in tensor subclasses, such as a DTensor",
    {"torch._C": "DisableTorchFunctionSubclass _dispatch_keys DispatchKey.Python"},
    TENSOR_VALUES,
)
BACKWARD = _feature(
    "backward time, and the loss given to backward()",
    {"torch._C": "_current_graph_task_id", "torch.jit._builtins": "_builtin_ops _builtin_table _register_builtin"},
)
ENGINE_CALLS = _feature(
    "the loss of a loop that calls autograd's engine itself", {"torch.autograd": "Variable._execution_engine"}, BACKWARD
)
# Only the backward pass that follows shows whether a batch or a model call was for training.
BATCHES = _feature(
    "data wait, epochs, samples from a DataLoader, and checkpoint loads",
    {"torch.utils.data.dataloader": "_BaseDataLoaderIter.__next__ DataLoader._index_sampler"},
    BACKWARD,
)
BATCH_INDICES = _feature(
    "the indices of a bad batch, and samples from a DataLoader with a custom sampler",
    {"torch.utils.data.dataloader": "_BaseDataLoaderIter._next_index"},
    BATCHES,
)
MODEL_CALLS = _feature(
    "forward time, evaluations, the parameter count, and samples from a model's input",
    {
        "torch._C": "_get_tracing_state _are_functorch_transforms_active",
        "torch.nn": "Module._modules Module._parameters",
    },
    BACKWARD,
    TENSOR_VALUES,
)
TOKENS = _feature("tokens", {"torch._C": "_is_alias_of"}, MODEL_CALLS)
FLOPS = _feature(
    "counted FLOPs, and the MFU from them",
    {
        "torch._C": "_dispatch_key_parse _dispatch_has_backend_fallback _dispatch_library _dispatch_get_all_op_names"
        " _dispatch_has_kernel_for_dispatch_key _dispatch_tls_set_dispatch_key_included _ExcludeDispatchKeyGuard"
        " DispatchKeySet _is_fwd_grad_enabled _autograd._get_sequence_nr _autograd._profiler_enabled"
        " _functions.AccumulateGrad._sequence_nr",
        "torch._ops": "_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS _higher_order_ops OpOverload._schema",
    },
    MODEL_CALLS,
)
FLOPS_BESIDE_DYNAMO = _feature(
    "counted FLOPs, once Dynamo is imported (creating an optimizer imports it)",
    {"torch._dynamo.eval_frame": "set_eval_frame|_maybe_set_eval_frame"},
)
COMPILED_GRAPHS = _feature(
    "the FLOPs of compiled models, and the forward time of compiled functions",
    {
        "torch._dynamo.output_graph": "OutputGraph.call_user_compiler OutputGraph.install_global_unsafe",
        "torch._ops": "OpOverload OpOverloadPacket",
        "torch.utils._pytree": "tree_leaves",
    },
    MODEL_CALLS,
    COMPILED_SCRIPTS,
)
COMPILATION = _feature(
    "the time of compilation, and the reasons for recompiling",
    {
        "torch._dynamo.callback": "CompilationCallbackHandler.run_start_callbacks"
        " CompilationCallbackHandler.run_end_callbacks",
        "torch._dynamo.convert_frame": "get_and_maybe_log_recompilation_reasons|get_and_maybe_log_recompilation_reason",
    },
)
COMPILED_WRAPPERS = _feature(
    "passing a function that otel-train wraps, such as clip_grad_norm_, directly to torch.compile",
    {"torch._dynamo.trace_rules": "check"},
)
_feature(
    "steps whose optimizer.step() is inside a compiled function",
    {"torch._dynamo.symbolic_convert": "InstructionTranslator.current_tx"},
)
LOSS_SCALE = _feature(
    "the loss and its scale, where a GradScaler is used",
    {"torch.amp": "GradScaler._enabled GradScaler._scale GradScaler._per_optimizer_states"},
)
SCHEDULES = _feature(
    "reading the planned steps and the resumed step from a learning-rate schedule",
    {"torch.optim.lr_scheduler": "SequentialLR._schedulers SequentialLR._milestones ChainedScheduler._schedulers"},
)
PIPELINES = _feature(
    "the samples, loss and parameters of a pipeline as a whole",
    {
        "torch.distributed.pipelining.schedules": "_PipelineSchedule._compute_loss _PipelineSchedule._n_microbatches"
        " _PipelineStageBase.forward_one_chunk _PipelineStageBase.backward_one_chunk"
        " PipelineScheduleSingle._stage PipelineScheduleMulti._stages"
    },
    BACKWARD,
)
PEER_WAITS = _feature(
    "timing the wait for other ranks, and finding the rank at fault from that wait",
    {
        "torch.distributed": "_broadcast_coalesced _verify_params_across_processes"
        " Work._get_op_type ProcessGroup._get_sequence_number_for_group distributed_c10d._new_process_group_helper",
        "torch.autograd": "Variable._execution_engine.queue_callback",
    },
    BACKWARD,
    TENSOR_VALUES,
)
LAYERS = _feature(
    "each layer's norms, where a NaN began, and the checks for silent mistakes",
    {
        "torch": "_foreach_norm _foreach_mul _foreach_sub_",
        "torch._C": "_autograd.SavedTensor _autograd._enable_record_function _autograd._profiler_enabled",
    },
    MODEL_CALLS,
)
PROFILES = _feature(
    "profiles",
    {"torch._C": "_autograd._profiler_enabled", "torch.autograd.profiler": "_prepare_profiler _enable_profiler"},
)

# JAX.

JAX_STEPS = _feature("steps found in JAX without @traced_step", {"jax._src.core": "trace_state_clean"})
_feature("steps, loss and FLOPs from jitted functions", {"jax.nn": "softplus._cache_size"})  # any jitted function
OPTAX_OPTIMIZERS = _feature(
    "steps of a script that imports optax and never calls apply_updates", {"optax._src.combine": "chain"}
)
ORBAX_ASYNC_SAVES = _feature(
    "Orbax's asynchronous saves",
    {"orbax.checkpoint._src.checkpointers.async_checkpointer": "_AsyncManager.start_async_commit"},
)

# Trainers. `Probe.surround` skips a private function that is missing, so only `doctor` reads these.

for _package in "lightning.pytorch", "pytorch_lightning":
    _feature("the automatic Lightning callback", {_package: "Trainer._run"})
    _feature("the Lightning callback, with the values of self.log", {_package: "Trainer._logger_connector"})
    _feature("leaving out the learning-rate finder's steps", {f"{_package}.callbacks.lr_finder": "_lr_find"})
    _feature(
        "leaving out the batch-size finder's steps", {f"{_package}.callbacks.batch_size_finder": "_scale_batch_size"}
    )
_feature("the Trainer's evaluations, where a subclass replaces evaluate", {"transformers": "Trainer._evaluate"})
_feature("the Trainer's saves", {"transformers": "Trainer._save_checkpoint Trainer._get_output_dir"})
_feature("the Trainer's checkpoint loads", {"transformers": "Trainer._load_from_checkpoint"})
_feature(
    "the exact start and end of GRPO's rollouts",
    {"trl.trainer.grpo_trainer": "GRPOTrainer._generate_and_score_completions"},
)
_feature("leaving out the model call with which Keras builds a model", {"keras": "Model._symbolic_build"})
_feature(
    "reports from Ray Train's workers",
    {
        "ray.train.v2.api.data_parallel_trainer": "DataParallelTrainer._get_train_func",
        "ray.train.v2._internal.execution.callback": "WorkerCallback.before_worker_shutdown",
        "ray.train.v2._internal.execution.context": "TrainContext.report",
    },
)
_feature("Ray Train's saves", {"ray.train.v2._internal.execution.context": "TrainContext._upload_checkpoint"})
_feature("data wait and samples from a Ray dataset", {"ray.data.iterator": "DataIterator._iter_batches"})
_feature("dmlcloud's planned epochs", {"dmlcloud": "Stage._run_epoch_overridden"})
_feature("OLMo-core's own steps and plan", {"olmo_core.train": "Trainer._iter_callbacks Trainer._get_max_steps"})
_feature("leaving out OLMo-core's dry run", {"olmo_core.train": "Trainer._dry_run_batch"})
_feature("options from tyro", {"tyro._cli": "_cli_impl"})


def is_available(feature: Feature) -> bool:
    """Warns once if not. It imports the modules that the feature names, so ask only when they are about to be used."""
    if (name := missing_name(feature)) is not None:
        warn_once(switched_off(feature.lost, name))
    return name is None


def switched_off(lost: str, name: str) -> str:
    return f"switched off, since this release has no {name}: {lost}"


def missing_name(feature: Feature) -> str | None:
    """The first name that is missing for the feature, or for one that it needs."""
    own = (name.partition("|")[0].replace(":", ".") for name in feature.names if not _exists(name))
    return next(filter(None, map(missing_name, feature.needs)), None) or next(own, None)


def _exists(name: str) -> bool:
    module_name, _, paths = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if f"{module_name}.".startswith(f"{error.name}."):
            return False
        raise
    return any(_has(module, path) for path in paths.split("|"))


def _has(owner: Any, path: str) -> bool:
    name, _, rest = path.partition(".")
    if hasattr(owner, name):
        return not rest or _has(getattr(owner, name), rest)
    if rest or not isinstance(owner, type):
        return False
    # An attribute of instances is annotated on the class, or set by its constructor.
    constructor = getattr(inspect.unwrap(vars(owner).get("__init__", int)), "__code__", None)
    return name in getattr(owner, "__annotations__", ()) or name in getattr(constructor, "co_names", ())
