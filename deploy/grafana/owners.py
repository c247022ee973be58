"""The dashboard of who used what, and how much of it was lost."""

from grafana_foundation_sdk.builders import common, dashboard
from grafana_foundation_sdk.models import dashboard as models
from panels import Column, filled, graph, listing, page, stacked

from otel_train._internal.schema import catalog
from otel_train._internal.sinks.otel.prometheus import label_of

GROUPS = dict(zip(("Owner", "Team", "User", "Account", "Partition", "Namespace"), catalog.OWNERS, strict=True))
CAUSES = {
    "Start-up": "startup",
    "Checkpoints": "checkpoint",
    "Hangs": "stalled|hung",
    "Unsaved work": "unsaved",
    "Data": "data",
    "Stragglers": "straggler",
}
USED = "owner:training_used:increase1m"
NOT_STEPS = "startup|checkpoint|evaluation|stalled|hung|unsaved"


def _by_group(series: str) -> str:
    return f'label_replace(label_join({series}, "group", "", "$by"), "group", "(none)", "group", "")'


def _used(items: str, by: str = "group") -> str:
    """The sum over the time range, in device-seconds or money."""
    summed = f'sum_over_time({USED}{{training_item=~"{items}"}}[$__range])'
    return f"sum by ({by}) ({_by_group(summed)})"


def owners() -> dashboard.Dashboard:
    choices = ", ".join(f"{title} : {label_of(attribute)}" for title, attribute in GROUPS.items())
    first = models.VariableOption(text="Owner", value=label_of(catalog.OWNER))
    by = dashboard.CustomVariable("by").label("By").values(choices).current(first)
    device = _used("device")
    in_use = USED + '{training_item="device"}'
    culprits = "group by (host_name, training_run_id) (max_over_time(rank:training_culprit:bool[$__range]))"
    return filled(
        page("Owners", "Who used the devices in the time range, and how much of that was lost.", "7d")
        .refresh("5m")
        .with_variable(by),
        listing(
            "Use",
            "Goodput is the share of the device time that went to steps which were not lost with a run's end. "
            "MFU is weighted by device time, over the runs that have one.",
            {"group": "Who"},
            [
                Column("Device-hours", f"{device} / 3600", "short"),
                Column("MFU", f"{_used('mfu')} / ({_used('with_mfu')} > 0)", "percentunit"),
                Column("Goodput", f"clamp_min(1 - {_used(NOT_STEPS)} / ({device} > 0), 0)", "percentunit"),
            ],
            height=8,
        ).sort_by([common.TableSortByFieldState().display_name("Device-hours").desc(True)]),
        listing(
            "Cost",
            "Of the runs that have a price.",
            {"group": "Who", "training_currency": "Currency"},
            [Column("Cost", _used("cost", "group, training_currency"), "short")],
            height=6,
        ),
        listing(
            "Device-hours lost",
            "Unsaved work is what a run that failed or was stopped had done since its last checkpoint. "
            "The last two are parts of steps, and may overlap.",
            {"group": "Who"},
            [Column(title, f"({_used(items)} or 0 * {device}) / 3600", "short") for title, items in CAUSES.items()],
            height=8,
        ),
        stacked(
            graph(
                "Devices in use",
                "From each minute's device time.",
                "short",
                {"{{group}}": f"sum by (group) ({_by_group(in_use)}) / 60"},
                24,
            )
        ),
        listing(
            "Hosts at fault more than once",
            "The runs in which a rank on that host hung, died, failed alone, was a straggler or had a faulty GPU.",
            {"host_name": "Host"},
            [Column("Runs", f"count by (host_name) ({culprits}) > 1", "none")],
            height=8,
        ).sort_by([common.TableSortByFieldState().display_name("Runs").desc(True)]),
    )
