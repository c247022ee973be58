"""The few kinds of panel and variable that the dashboards are made of."""

from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = styles.DataSourceRef("prometheus", "${datasource}")
# In the order of run:training_state:max, from 1.
_STATES = {
    "completed": "blue",
    "running": "green",
    "interrupted": "yellow",
    "stalled": "orange",
    "not finite": "red",
    "lost": "red",
    "failed": "red",
}
STATES = [
    models.ValueMap({str(code): models.ValueMappingResult(*state) for code, state in enumerate(_STATES.items(), 1)})
]


class Column(NamedTuple):
    title: str
    query: str
    unit: str


DURATION = "dtdurations"
_DURATION_DECIMALS = 1  # one more unit: with none, Grafana shows 1.9 hours as "1 hour"
_PAGES = "Fleet", "Run", "Ranks", "Owners", "Runbook"
_OF_ONE_RUN = {"Run", "Ranks"}


def page(title: str, description: str, since: str) -> dashboard.Dashboard:
    # Only one run's pages pass their variables on. Fleet's name may be "All", which is no run's.
    links = [
        dashboard.DashboardLink(other)
        .type(models.DashboardLinkType.LINK)
        .url(f"/d/otel-train-{other.lower()}" + "?${datasource:queryparam}" * ({title, other} != _OF_ONE_RUN))
        .include_vars({title, other} == _OF_ONE_RUN)
        .keep_time(True)
        for other in _PAGES
        if other != title
    ]
    return (
        dashboard.Dashboard(f"Training / {title}")
        .uid(f"otel-train-{title.lower()}")
        .description(description)
        .tags(["otel-train"])
        .time(f"now-{since}", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .links(links)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )


def choice(name: str, title: str, series: str, label: str) -> dashboard.QueryVariable:
    """Of everything in the time range, so that a finished run can be picked."""
    return (
        dashboard.QueryVariable(name)
        .label(title)
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def latest(series: str) -> str:
    return f"last_over_time({series}[$__range])"


def standing(matchers: str) -> str:
    """The findings of the runs that match, as each run was last seen."""
    return f"{latest(f'run:training_finding:step{matchers}')} > 0"


def _described(panel, title: str, description: str, width: int, height: int):
    return panel.title(title).description(description).datasource(SOURCE).span(width).height(height)


def _in_unit(panel, unit: str):
    return panel.unit(unit).decimals(_DURATION_DECIMALS) if unit == DURATION else panel.unit(unit)


def filled(board: dashboard.Dashboard, *parts) -> dashboard.Dashboard:
    for place, part in enumerate(parts, 1):
        (board.with_row if isinstance(part, dashboard.Row) else board.with_panel)(part.id(place))
    return board


def number(title: str, description: str, query: str, unit: str, width: int = 3) -> stat.Panel:
    plain = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps([models.Threshold(color="text")])
    return (
        _in_unit(_described(stat.Panel(), title, description, width, 4), unit)
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .thresholds(plain)
        .no_value("-")
    )


def state(query: str) -> stat.Panel:
    panel = number("State", "The worst of its ranks' states.", query, "none")
    return panel.mappings(STATES).color_mode(styles.BigValueColorMode.BACKGROUND)


def graph(title: str, description: str, unit: str, lines: dict[str, str], width: int = 8) -> timeseries.Panel:
    """`lines` has each query by its legend."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    panel = _in_unit(_described(timeseries.Panel(), title, description, width, 8), unit)
    for letter, (name, query) in zip("ABCDEFGH", lines.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name).range())
    if not all(query.startswith("run:") for query in lines.values()):
        panel.max_data_points(200)  # each point costs a pass over every rank
    return panel.legend(legend.placement(styles.LegendPlacement.BOTTOM))


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL)).fill_opacity(70)


def listing(title: str, description: str, labels: dict[str, str], columns: list[Column], height: int) -> table.Panel:
    """One row for each combination of the labels, which `labels` gives titles."""
    panel, titles = _described(table.Panel(), title, description, 24, height), dict(labels)
    for letter, column in zip("ABCDEFGHIJKL", columns, strict=False):
        query = f"max by ({', '.join(labels)}) ({column.query})"
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).instant().format(PromQueryFormat.TABLE))
        style = {"unit": column.unit} | ({"decimals": _DURATION_DECIMALS} if column.unit == DURATION else {})
        panel.override_by_name(column.title, [models.DynamicConfigValue(*each) for each in style.items()])
        titles[f"Value #{letter}" if len(columns) > 1 else "Value"] = column.title
    order = {name: place for place, name in enumerate(titles)}
    arrangement = {"excludeByName": {"Time": True}, "renameByName": titles, "indexByName": order}
    panel.with_transformation(models.DataTransformerConfig("merge", options={}))
    return panel.with_transformation(models.DataTransformerConfig("organize", options=arrangement))


def finding_list(description: str, labels: dict[str, str], steps: str, height: int) -> table.Panel:
    panel = listing("Findings", description, labels, [Column("From step", steps, "locale")], height)
    for title in labels.values():  # or an empty cell would have the text of the empty table
        panel.override_by_name(title, [models.DynamicConfigValue("noValue", "-")])
    return panel.no_value("Nothing reported. The run's report says what was checked.")
