"""The dashboard of one run, over all its ranks."""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as models
from one_run import RUN, of_one_run, top_row
from panels import DURATION, choice, filled, graph, stacked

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
        dashboard.Row("GPUs"),
        graph(
            "Utilisation", "Share of time with a kernel running.", "percentunit", _spread("hw_gpu_utilization_ratio"), 6
        ),
        graph("Memory", "In use, by all processes.", "bytes", _spread("hw_gpu_memory_usage_bytes"), 6),
        graph("Power", "Of one GPU.", "watt", _spread("hw_power_watts"), 6),
        graph("Temperature", "Of one GPU.", "celsius", _spread("hw_temperature_celsius"), 6),
    )


def _spread(metric: str) -> dict[str, str]:
    """Three lines, however many GPUs there are. Several ranks may report one."""
    return {name: f"{name}(max by (hw_id) ({metric}{RUN}))" for name in ("min", "avg", "max")}
