"""Reports and tables for a terminal. All text goes through `plain`, so none is markup or an escape."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.align import Align
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from otel_train._internal.diagnosis.findings import Finding
from otel_train._internal.diagnosis.verdicts import tone
from otel_train._internal.records.job.goodput import RestartedJob
from otel_train._internal.reports import contents
from otel_train._internal.reports.contents import Report
from otel_train._internal.reports.learning import code_in_words
from otel_train._internal.reports.speed import profile_in_words
from otel_train._internal.reports.text import escaped
from otel_train._internal.util.wording import duration, share

_COLOURS = {"good": "green", "warning": "yellow", "bad": "red"}
_SHOWN = 5  # entries of each list, such as the anomalies
_BAR_WIDTH = 30
_PIPED_WIDTH = 10_000  # so that no line is wrapped, for grep
_REFRESH_SECONDS = 1.0
_PIPED_REFRESH_SECONDS = 10.0


def console() -> Console:
    made = Console(highlight=False, emoji=False, markup=False)
    if not made.is_terminal:
        made.width = _PIPED_WIDTH
    return made


def show(*parts: RenderableType) -> None:
    """Prints without the spaces that pad the ends of a table's lines."""
    screen = console()
    with screen.capture() as captured:
        screen.print(Group(*parts))
    print("\n".join(line.rstrip(" ") for line in captured.get().split("\n")), end="", flush=True)


def plain(text: object, style: str = "") -> Text:
    return Text(escaped(text), style)


def table(headings: Sequence[str], rows: Iterable[Sequence[RenderableType]], numeric_from: int = 99) -> Table:
    made = Table(box=None, show_header=any(headings), pad_edge=False, header_style="bold")
    for index, heading in enumerate(headings):
        made.add_column(plain(heading), justify="right" if index >= numeric_from else "left", overflow="fold")
    for row in rows:
        made.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    return made


def rendered(report: Report) -> Group:
    return Group(*_parts(report))


def watch(report: Report, also: Callable[[], None]) -> None:
    """Redraws the report until the run ends. Into a pipe, it prints one line now and then."""
    screen = console()
    with Live(console=screen, auto_refresh=False, transient=True) as live:
        due = 0.0
        while report.run.state == "running":
            if screen.is_terminal:
                live.update(rendered(report), refresh=True)
            elif time.monotonic() >= due:
                due = time.monotonic() + _PIPED_REFRESH_SECONDS
                values = [f"{label} {value}" for label, value, _ in contents.rows(report)]
                print(escaped(f"{report.verdict.headline}; {'; '.join(values)}"), flush=True)
            also()
            time.sleep(_REFRESH_SECONDS)
            report.catch_up()


def _parts(report: Report) -> Iterator[RenderableType]:
    figures = report.figures
    for finding in report.verdict, *report.findings:
        yield from _finding(finding)
    yield plain(f"{figures.name} ({figures.id})", "bold") + plain(f": {contents.subtitle(report)}")
    if figures.planned_steps:
        done = min(1.0, figures.step / figures.planned_steps)
        running = figures.state == "running" and figures.remaining_seconds is not None
        left = f", {duration(figures.remaining_seconds or 0)} left" * running
        yield table(["", ""], [[ProgressBar(1, done, width=_BAR_WIDTH + 12), f"{int(done * 100)}%{left}"]])
    yield Text()
    rows = contents.rows(report)
    yield table(["", "", ""], ([label, plain(value, "bold"), plain(more, "dim")] for label, value, more in rows))
    yield from _learning(report)
    if phase_times := contents.phase_times(figures):
        yield Text()
        shares = ((phase, duration(seconds), share(part), _bar(part)) for phase, seconds, part in phase_times)
        yield table(["time", "", "", ""], shares, numeric_from=1)
    for _, title, cells in report.speed.tables():
        yield from (Text(), plain(title, "bold"), table([""] * len(cells[0]), cells))
    if report.restarts:
        yield from _job(report.restarts)
    yield Text()
    if code := code_in_words(report.run.lead):
        yield plain(f"code  {code}", "dim")
    yield table(["checks"], ([plain(each, "dim")] for each in report.checks_in_words()))
    yield from _listed("anomalies", [text for _, text in report.anomalies_by_step()], "")
    profiles = report.profiles()
    yield from _listed(
        "profiles", [f"{each['text']}: {each['path'] or 'the file is missing'}" for each in profiles], ""
    )
    for latest in profiles[-1:]:
        yield from (plain(f"  step {latest['step']:,}. {each}") for each in profile_in_words(latest))
    yield from _listed("missing from the record", report.missing, "yellow")


def _finding(finding: Finding) -> Iterator[RenderableType]:
    yield plain(finding.headline, f"bold {_COLOURS[tone(finding)]}")
    rows = [[" ", each] for each in finding.evidence] + [[" ", f"Next: {finding.advice}"]] * bool(finding.advice)
    yield table(["", ""], rows)
    yield Text()


def _learning(report: Report) -> Iterator[RenderableType]:
    if rows := list(report.learning.rows()):
        yield Text()
        yield table(["value", "last", "best", report.learning.caveat()], rows)
    for kind, text in report.learning.conclusions():
        yield plain(text, _COLOURS.get(kind, "dim"))


def _job(job: RestartedJob) -> Iterator[RenderableType]:
    yield Text()
    yield plain(contents.job_title(job), "bold") + plain(f": {contents.job_line(job)}")
    yield table(contents.ATTEMPT_HEADINGS, contents.attempt_rows(job), numeric_from=4)
    yield Text()
    uses = ([words, share(part), hours, cost] for _, words, part, hours, cost in contents.job_rows(job))
    yield table(["wall time", "", "", ""], uses, numeric_from=1)


def _listed(title: str, entries: list[str], style: str) -> Iterator[RenderableType]:
    if entries:
        more = [f"and {len(entries) - _SHOWN:,} more; --json has them all"] * (len(entries) > _SHOWN)
        yield Text()
        yield table([title], ([plain(each, style)] for each in entries[:_SHOWN] + more))


def _bar(part: float) -> Align:
    mark = "#" if console().options.ascii_only else "■"
    return Align.left(Text(mark * round(part * _BAR_WIDTH), "blue", justify="left"))
