"""What the Run and Ranks dashboards share."""

from grafana_foundation_sdk.builders import dashboard
from panels import DURATION, choice, latest, number, page, state

RUN = '{training_run_id="$run"}'


def of_one_run(title: str, description: str) -> dashboard.Dashboard:
    names = choice("name", "Name", "run:training_state:max", "training_run_name")
    ids = choice("run", "Run", 'run:training_state:max{training_run_name="$name"}', "training_run_id")
    return page(title, description, "6h").with_variable(names).with_variable(ids)


def top_row() -> list:
    left = f"run:training_remaining_seconds:max{RUN}"
    return [
        state(latest(f"run:training_state:max{RUN}")),
        number("Time left", "With the evaluations and checkpoints to come.", left, DURATION),
        number("Ends", "At the present pace.", f"(time() + {left}) * 1000", "dateTimeAsLocalNoDateIfToday"),
        number("Progress", "Steps over planned steps.", latest(f"run:training_progress:ratio{RUN}"), "percentunit"),
        number("Step", "The latest step's number.", latest(f"run:training_step:max{RUN}"), "locale"),
        number("MFU", "The last that was known.", latest(f"run:training_mfu:mean{RUN}"), "percentunit"),
        number("Cost", "So far, in the price's currency.", latest(f"run:training_cost:sum{RUN}"), "short"),
        number("Cost at the end", "As last projected.", latest(f"run:training_projected_cost:sum{RUN}"), "short"),
    ]
