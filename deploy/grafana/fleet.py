"""The dashboard of all runs."""

from grafana_foundation_sdk.builders import common, dashboard
from grafana_foundation_sdk.models import dashboard as models
from panels import (
    DURATION,
    STATES,
    Column,
    choice,
    filled,
    finding_list,
    graph,
    latest,
    listing,
    number,
    page,
    standing,
)

NAMED = '{training_run_name=~"$name"}'


def fleet() -> dashboard.Dashboard:
    states = f"run:training_state:max{NAMED}"
    running = "and on (training_run_id) rank:training_live:bool"
    to_run = "/d/otel-train-run?var-name=${__data.fields.Name:percentencode}&var-run=${__value.raw:percentencode}"
    of_run = {"training_run_name": "Name", "training_run_id": "Id"}
    kinds = f"group by ({', '.join(of_run)}, training_finding) ({standing(NAMED)})"
    runs = listing(
        "Runs",
        "Every run in the time range, with its last figures. Its id leads to the run. "
        "Findings is blank where none was reported, whether or not the checks could be made.",
        of_run,
        [
            Column("State", latest(states), "none"),
            Column("Findings", f"count without (training_finding) ({kinds})", "none"),
            Column("Step", latest(f"run:training_step:max{NAMED}"), "locale"),
            Column("Progress", latest(f"run:training_progress:ratio{NAMED}"), "percentunit"),
            Column("Time left", f"run:training_remaining_seconds:max{NAMED}", DURATION),
            Column("Elapsed", latest(f"run:training_elapsed_seconds:max{NAMED}"), DURATION),
            Column("MFU", latest(f"run:training_mfu:mean{NAMED}"), "percentunit"),
            Column("Cost", latest(f"run:training_cost:sum{NAMED}"), "short"),
            Column("Cost at the end", latest(f"run:training_projected_cost:sum{NAMED}"), "short"),
        ],
        height=12,
    )
    coloured = models.DynamicConfigValue("custom.cellOptions", {"type": "color-text"})
    runs.override_by_name("State", [models.DynamicConfigValue("mappings", STATES), coloured])
    link = {"title": "Open the run", "url": to_run + "&${datasource:queryparam}&${__url_time_range}"}
    findings = finding_list(
        "Those that stand, or stood when their run was last seen. The id leads to the run, and to any rank at fault.",
        {**of_run, "training_finding": "Finding"},
        f"min by ({', '.join(of_run)}, training_finding) ({standing(NAMED)})",
        height=7,
    )
    for panel in runs, findings:
        panel.override_by_name("Id", [models.DynamicConfigValue("links", [link])])
    runs.sort_by([common.TableSortByFieldState().display_name("State").desc(True)])
    names = choice("name", "Name", "run:training_state:max", "training_run_name")
    legend = "{{training_run_name}} {{training_run_id}}"
    return filled(
        page("Fleet", "All runs.", "24h").with_variable(names.multi(True).include_all(True).all_value(".*")),
        number("Running", "Runs that are making progress.", f"count({states} == 2) or vector(0)", "none", 4),
        number(
            "In trouble",
            "Runs that are stalled, not finite or lost, or have just failed.",
            f"count({states} >= 4) or vector(0)",
            "none",
            4,
        ),
        number(
            "With findings",
            "Runs that are making progress and have a finding. Never 0, since a run may not have been checked.",
            f"count({states} == 2 and on (training_run_id) {standing(NAMED)})",
            "none",
            4,
        ),
        number(
            "Next to end",
            "The shortest time left.",
            f"min(run:training_remaining_seconds:max{NAMED})",
            DURATION,
            6,
        ),
        number("Last to end", "The longest time left.", f"max(run:training_remaining_seconds:max{NAMED})", DURATION, 6),
        runs,
        findings,
        graph(
            "MFU", "Of each run, while it runs.", "percentunit", {legend: f"run:training_mfu:mean{NAMED} {running}"}, 12
        ),
        graph(
            "Progress", "Steps over planned steps.", "percentunit", {legend: f"run:training_progress:ratio{NAMED}"}, 12
        ),
    )
