"""The dashboard that sets one run's ranks side by side."""

from grafana_foundation_sdk.builders import common, dashboard, table
from one_run import RUN, of_one_run, top_row
from panels import Column, filled, graph, latest, listing

from otel_train._internal.schema import phases, thresholds

RANK, GPU = "rank {{training_rank}}", "{{hw_id}}"


def ranks() -> dashboard.Dashboard:
    def share(phase: str) -> str:
        return f'rank:training_phase:rate5m{{training_run_id="$run", training_phase_name="{phase}"}}'

    def whole_run(phase: str) -> Column:
        seconds = latest(f'training_phase_time_seconds_total{{training_run_id="$run", training_phase_name="{phase}"}}')
        elapsed = latest(f"training_run_elapsed_time_seconds{RUN}")
        return Column(phase.title(), f"{seconds} / ignoring (training_phase_name) {elapsed}", "percentunit")

    excess = f"rank:training_phase_excess:rate5m{RUN}"
    info, clocks = (
        latest(f"training_run_info{RUN}"),
        'training_gpu_clock_hertz{training_gpu_clock_domain="sm", ' + RUN[1:],
    )
    hosts = f"* on (training_rank) group_left (host_name) max by (training_rank, host_name) ({info})"
    slowest = listing(
        "Who is slow, and in what",
        "Share of a step that a rank spends in a phase, above what the quicker ranks do. "
        f"A straggler has over {thresholds.STRAGGLER_SHARE:.0%}.",
        {"training_rank": "Rank", "host_name": "Host", "training_phase_name": "Phase"},
        [Column("Excess", f"topk(10, {latest(excess)}) {hosts}", "percentunit")],
        height=7,
    ).sort_by([common.TableSortByFieldState().display_name("Excess").desc(True)])
    return filled(
        of_one_run("Ranks", "The ranks of one run, side by side."),
        *top_row(),
        _who_waits(),
        slowest,
        graph(
            "Waiting for peers",
            "Share of the last five minutes: the 16 lowest. The others wait for the rank that waits least.",
            "percentunit",
            {RANK: f"bottomk(16, rank:training_peer_wait:rate5m{RUN})"},
            12,
        ),
        graph(
            "Own work",
            "Time in a step, without waits for other ranks: the 16 highest.",
            "s",
            {RANK: f"topk(16, rank:training_work:seconds{RUN})"},
            12,
        ),
        graph(
            "Data",
            "Share of time waiting for a batch: the 16 highest.",
            "percentunit",
            {RANK: f"topk(16, {share('data')})"},
        ),
        graph(
            "Forward",
            "Share of time in the forward pass: the 16 highest.",
            "percentunit",
            {RANK: f"topk(16, {share('forward')})"},
        ),
        graph(
            "Backward",
            "The 16 lowest. Ranks wait here for the slowest rank, so the lowest line is the suspect.",
            "percentunit",
            {RANK: f"bottomk(16, {share('backward')})"},
        ),
        graph(
            "Idle time",
            "Since a rank's last progress. In a hang, the highest stopped first.",
            "s",
            {RANK: f"topk(16, rank:training_idle_seconds:max{RUN})"},
        ),
        graph("Loss", "The 16 highest.", "none", {RANK: f"topk(16, rank:training_loss:max{RUN})"}),
        graph(
            "GPU clock",
            "The 16 slowest.",
            "hertz",
            {GPU: f"bottomk(16, min by (hw_id) ({clocks}))"},
        ),
        graph(
            "Process memory",
            "Without the loader's workers: the 16 highest. A leak is a line that keeps rising.",
            "bytes",
            {RANK: f"topk(16, max by (training_rank) (training_process_memory_usage_bytes{RUN}))"},
            12,
        ),
        graph(
            "Device memory",
            "In tensors after a step: the 16 highest.",
            "bytes",
            {RANK: f"topk(16, max by (training_rank) (training_memory_allocated_bytes{RUN}))"},
            12,
        ),
        listing(
            "All ranks",
            "Share of each rank's whole run.",
            {"training_rank": "Rank"},
            [whole_run(phase) for phase in (*phases.IN_STEP, "other")],
            height=10,
        ),
    )


def _who_waits() -> table.Panel:
    """In a hang the ranks that wait are many and alike, so there is one row for each activity."""
    conditions, fault = f"rank:training_condition:step{RUN}", f"rank:training_fault:timestamp{RUN}"
    blamed = f'{fault} or label_replace(rank:training_straggler:ratio{RUN}, "training_fault", "straggler", "", "")'
    named = f'label_join(group without (error_type) ({blamed}), "activity", "", "training_fault")'
    info = f"rank:training_labels:info{RUN}"
    host = f"+ on (training_rank) group_left (host_name) max by (training_rank, host_name) ({info})"
    others = f"{conditions} unless on (training_rank) ({blamed})"
    alike = "activity, training_phase_name, training_collective_name"
    counted = f'count by ({alike}) (label_join({others}, "activity", "", "training_condition_name"))'
    return listing(
        "Who waits for whom",
        "The ranks at fault, each with its host, and how many of the others are waiting for them, and in what.",
        {
            "activity": "Activity",
            "training_rank": "Rank",
            "host_name": "Host",
            "training_phase_name": "Phase",
            "training_collective_name": "Collective",
        },
        [Column("Ranks", f"{named} {host} or on (training_rank) {named} or {counted}", "none")],
        height=7,
    ).sort_by([common.TableSortByFieldState().display_name("Ranks").desc(False)])
