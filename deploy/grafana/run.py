"""The dashboard of one run, over all its ranks."""

from grafana_foundation_sdk.builders import dashboard, table
from grafana_foundation_sdk.models import dashboard as models
from one_run import RUN, of_one_run, top_row
from panels import DURATION, choice, filled, finding_list, graph, stacked, standing

FOR_PEOPLE = 'alertstate="firing", severity!="none"'
PHASE = "{{training_phase_name}}"


def run() -> dashboard.Dashboard:
    service = choice("service", "Service", f"training_run_info{RUN}", "job").hide(models.VariableHide.HIDE_VARIABLE)
    service.regex(r"/^(?:[^\/]*\/)?(.*)$/")  # with a `service.namespace`, the job is `namespace/name`
    jaeger = dashboard.TextBoxVariable("jaeger").label("Jaeger").default_value("http://localhost:16686")
    search = "${jaeger:raw}/search?service=${service:percentencode}&start=${__from}000&end=${__to}000"
    traces = dashboard.DashboardLink("Traces").type(models.DashboardLinkType.LINK).target_blank(True)
    traces.url(search + "&tags=%7B%22training.run.id%22%3A%22${run:percentencode}%22%7D")
    board = of_one_run("Run", "One run, over all its ranks.")
    counters = ("nonfinite_steps", "loss_spikes", "stalls")
    return filled(
        board.with_variable(service).with_variable(jaeger).link(traces),
        *top_row(),
        _findings(),
        dashboard.Row("Learning"),
        graph(
            "Loss",
            "The mean over ranks. Absent while any is not finite.",
            "none",
            {"loss": f"run:training_loss:mean{RUN}"},
            12,
        ),
        graph(
            "Learning rate",
            "For each optimizer and group.",
            "sci",
            {"{{training_optimizer_index}}.{{training_optimizer_group}}": f"run:training_learning_rate:mean{RUN}"},
            6,
        ),
        graph(
            "Gradient norm",
            "Before clipping, where the script computes it.",
            "none",
            {"norm": f"run:training_gradient_norm:mean{RUN}"},
            6,
        ),
        graph(
            "Logged values",
            "The mean over ranks.",
            "none",
            {"{{training_scalar_name}}": f"run:training_scalar:mean{RUN}"},
            12,
        ),
        graph(
            "Anomalies",
            "So far, on the rank with the most.",
            "none",
            {name.replace("_", " "): f"max(training_{name}_total{RUN})" for name in counters},
            6,
        ),
        graph(
            "Alerts",
            "The alerts that are firing, and on how many ranks.",
            "none",
            {"{{alertname}}": f'count by (alertname) (ALERTS{{{FOR_PEOPLE}, training_run_id="$run"}})'},
            6,
        ),
        dashboard.Row("Speed"),
        graph(
            "Throughput",
            "The whole job's rate, summed over its ranks.",
            "short",
            {
                "samples": f"run:training_samples_per_second:sum{RUN}",
                "tokens": f"run:training_tokens_per_second:sum{RUN}",
            },
        ),
        graph(
            "MFU", "Model FLOPs over the devices' dense peak.", "percentunit", {"MFU": f"run:training_mfu:mean{RUN}"}
        ),
        stacked(
            graph(
                "Where the time goes",
                "Share of the last five minutes, as the mean over ranks.",
                "percentunit",
                {PHASE: f"run:training_phase:rate5m{RUN}"},
            )
        ),
        graph(
            "Time left",
            "To the planned end, and to the job's limit.",
            DURATION,
            {"ETA": f"run:training_remaining_seconds:max{RUN}", "limit": f"run:training_seconds_to_limit:max{RUN}"},
        ),
        graph(
            "Checkpoint age",
            "The work that a crash would lose.",
            DURATION,
            {"age": f"run:training_checkpoint_age_seconds:min{RUN}"},
        ),
        graph("Checkpoint size", "Of the latest save.", "bytes", {"size": f"max(training_checkpoint_size_bytes{RUN})"}),
        *_compilation(),
        *_imbalance(),
        *_memory(),
        dashboard.Row("GPUs"),
        graph(
            "Utilisation", "Share of time with a kernel running.", "percentunit", _spread("hw_gpu_utilization_ratio"), 6
        ),
        graph("Memory", "In use, by all processes.", "bytes", _spread("hw_gpu_memory_usage_bytes"), 6),
        graph("Power", "Of one GPU.", "watt", _spread("hw_power_watts"), 6),
        graph("Temperature", "Of one GPU.", "celsius", _spread("hw_temperature_celsius"), 6),
    )


def _findings() -> table.Panel:
    return finding_list(
        "Those that stand, or stood when the run was last seen. Only an alert names a rank. "
        "A hang, a NaN or a failure is under State.",
        {
            "training_finding": "Finding",
            "training_alert": "Alert",
            "training_rank": "Rank",
            "host_name": "Host",
            "training_phase_name": "Phase",
            "hw_id": "GPU",
        },
        standing(RUN),
        height=6,
    )


def _compilation() -> list:
    phase = '{training_run_id="$run", training_phase_name="compilation"}'
    unseen = "No compilation was timed"
    return [
        dashboard.Row("Compilation"),
        graph(
            "Compiling",
            "Share of the last five minutes, as the mean over the ranks that have compiled.",
            "percentunit",
            {"share": f"run:training_phase:rate5m{phase}"},
        ).no_value(unseen),
        graph(
            "Time spent compiling",
            "So far, with the start, on the rank with the most. The line is level once compilation has ended.",
            "s",
            {"time": f"max(training_phase_time_seconds_total{phase})"},
        ).no_value(unseen),
        graph(
            "Recompilations",
            "So far, on the compile-bound rank with the most. The report has the reasons.",
            "none",
            {"count": f"max(training_recompilations_total{RUN}) {_during('compile_bound')}"},
        ).no_value("Sent only with the finding compile_bound"),
    ]


def _imbalance() -> list:
    def spread(series: str) -> dict[str, str]:
        return {name: f"{name}({series}{RUN})" for name in ("min", "avg", "max")}

    return [
        dashboard.Row("Imbalance"),
        graph(
            "Waiting for peers",
            "Share of the last five minutes, over the ranks. If even the lowest line is high, the ranks take turns "
            "at being slowest, or the network is slow. If only the lowest is near 0, look for a straggler.",
            "percentunit",
            spread("rank:training_peer_wait:rate5m"),
            12,
        ).no_value("No wait for other ranks was timed"),
        graph(
            "Own work",
            "A rank's usual time in a step, without its timed waits for other ranks. "
            "The lines are apart if some ranks always have more work, as with unequal pipeline stages.",
            "s",
            spread("rank:training_work:seconds"),
            12,
        ).no_value("Sent only in a job of several ranks"),
    ]


def _memory() -> list:
    def most(**metrics: str) -> dict[str, str]:
        return {name: f"max(training_{metric}_bytes{RUN})" for name, metric in metrics.items()}

    part, place = "training_model_memory_part", "training_model_memory_place"
    parts = f"max by ({part}, {place}) (training_model_memory_usage_bytes{RUN}) {_during('memory_leak')}"
    free = f"training_host_memory_available_bytes{RUN} / training_host_memory_limit_bytes{RUN}"
    on_gpu = f"hw_gpu_memory_usage_bytes{RUN} / hw_gpu_memory_limit_bytes{RUN}"
    return [
        dashboard.Row("Memory"),
        graph(
            "Against the limit",
            "The share in use on the fullest host, within the job's limit, and on the fullest GPU. "
            "Other processes count too.",
            "percentunit",
            {"host": f"1 - min({free})", "GPU": f"max({on_gpu})"},
            6,
        )
        .min(0)
        .max(1),
        graph(
            "Process memory",
            "Of a rank's process, and of its loader's workers. Each line is the most that any rank holds.",
            "bytes",
            most(process="process_memory_usage", workers="loader_memory_usage"),
            6,
        ),
        graph(
            "Device memory",
            "In tensors after a step, in tensors at the peak, and held by the allocator. "
            "Each line is the most that any rank holds.",
            "bytes",
            most(tensors="memory_allocated", peak="memory_peak", reserved="memory_reserved"),
            6,
        ).no_value("No device's memory was read"),
        graph(
            "Memory by part",
            "Weights, gradients and the optimizer's state, as last read: the most that a leaking rank holds. "
            "The report has them for any run.",
            "bytes",
            {"{{" + part + "}} on the {{" + place + "}}": parts},
            6,
        ).no_value("Sent only with the finding memory_leak"),
    ]


def _during(finding: str) -> str:
    """Prometheus repeats a series for five minutes after its rank has stopped sending it."""
    return f'and on () run:training_finding:step{{training_run_id="$run", training_finding="{finding}"}} > 0'


def _spread(metric: str) -> dict[str, str]:
    """Three lines, however many GPUs there are. Several ranks may report one."""
    return {name: f"{name}(max by (hw_id) ({metric}{RUN}))" for name in ("min", "avg", "max")}
