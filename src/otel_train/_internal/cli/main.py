"""The command line. Each command's module is imported only when it is run."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from otel_train._internal.prune import amounts
from otel_train._internal.records.lines import RecordError
from otel_train._internal.reports.text import tell
from otel_train._internal.schema import parsing, settings
from otel_train._internal.version import __version__

_RUN = "a run's id or name, or the path of its file or folder"
_REFUSED, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            options = _parser().parse_args(arguments)
            module, _, function = options.command.partition(":")
            return int(getattr(importlib.import_module(f"otel_train._internal.{module}"), function)(options))
        finally:
            print(end="", flush=True)
    except RecordError as error:
        tell(error)
        return _REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:  # from writing the output: errors in reading a record are RecordErrors
        if not isinstance(error, BrokenPipeError):  # a closed pipe, as under `head`, needs no message
            tell(f"the output can't be written: {error.strerror}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the interpreter would try again at exit
        return _REFUSED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="otel-train",
        description="Report on training runs, from the records that they leave in .otel-train/.",
        epilog="To record a run: opentelemetry-instrument python train.py",
    )
    parser.add_argument("--version", action="version", version=f"otel-train {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    configured = settings.from_environment(os.environ)[0].dir
    folder = Path(settings.DEFAULT_DIR if configured == settings.NOWHERE else configured)

    def command(name: str, function: str, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(command=function)
        if name not in ("doctor", "drill", "stack"):
            where = "the folder of records; by default OTEL_TRAIN_DIR, or .otel-train"
            if name == "serve":
                where = "the folder to search for records, with those below it; by default OTEL_TRAIN_DIR, or this one"
            added.add_argument("--dir", type=_path, default=folder, help=where)
        return added

    def metric_options(added: argparse.ArgumentParser, purpose: str) -> None:
        added.add_argument("--metric", metavar="NAME", help=purpose)
        mode = _typed(parsing.one_of("min", "max"), "min or max")
        added.add_argument("--mode", type=mode, metavar="min|max", help="whether the metric should be low or high")

    def attempt_option(added: argparse.ArgumentParser, *words: str) -> None:
        accepted = f"an attempt's number from 1, or {' or '.join(words)}"
        purpose = "of a job that was restarted, show this attempt alone"
        added.add_argument(
            "--attempt",
            type=_typed(parsing.ordinal_or(*words), accepted),
            metavar="|".join(["N", *words]),
            help=purpose,
        )

    report = command("report", "cli.commands:report", "Say how a run went, and what to try next.")
    report.add_argument("run", nargs="?", type=_run, metavar="RUN", help=f"{_RUN}; by default the latest")
    report.add_argument("--html", type=_path, metavar="FILE", help="also write the report as a web page, with plots")
    metric_options(report, "the logged value that picks the best checkpoint; by default a validation loss")
    attempt_option(report, "last")
    manner = report.add_mutually_exclusive_group()
    manner.add_argument("--json", action="store_true", help="print JSON")
    manner.add_argument("--watch", action="store_true", help="redraw the report until the run ends")

    listing = command("list", "cli.commands:list_runs", "List the runs, oldest first or ranked by a metric.")
    listing.add_argument("runs", nargs="*", type=_run, metavar="RUN", help=f"{_RUN}; by default all")
    compare = command("compare", "cli.commands:compare", "Compare the runs' speed, cost and loss with the first run's.")
    pair = "a single RUN is compared with the latest other run; by default the latest two"
    compare.add_argument("runs", nargs="*", type=_run, metavar="RUN", help=f"{_RUN}; {pair}")
    percent = _typed(parsing.percentage, "a percentage, such as 5%")
    count = _typed(parsing.count, settings.COUNT.accepted)
    compare.add_argument(
        "--max-slowdown",
        type=percent,
        metavar="PERCENT",
        help="exit with 1 if a run is over this much slower than the first",
    )
    compare.add_argument("--total-steps", type=count, metavar="N", help="project time and cost to step N")
    compare.add_argument("--html", type=_path, metavar="FILE", help="also write a web page with the runs' curves")
    target = _typed(parsing.any_number, "a number, such as 2.5")
    compare.add_argument(
        "--target", type=target, metavar="VALUE", help="show each run's time and cost until the metric reached VALUE"
    )
    condition = _typed(parsing.condition, "a hyperparameter and its value, such as lr=0.01 or 'layers>=4'")
    for each in listing, compare:
        metric_options(each, "rank the runs by this metric: a logged value such as val/loss, or mfu, cost and so on")
        each.add_argument("--last", action="store_true", help="rank by the metric's last value, not its best")
        each.add_argument(
            "--where",
            type=condition,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="keep only the runs with this hyperparameter; also != < <= > >=",
        )
        form = each.add_mutually_exclusive_group()
        form.add_argument("--json", action="store_true", help="print JSON")
        form.add_argument("--csv", action="store_true", help="print CSV")

    export = command("export", "cli.export:export", "Print the loss and every logged value, as CSV.")
    export.add_argument("runs", nargs="*", type=_run, metavar="RUN", help=f"{_RUN}; by default the latest")
    export.add_argument("--metric", action="append", default=[], metavar="NAME", help="only this curve; repeatable")
    form = export.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print CSV (the default)")
    form.add_argument("--jsonl", "--json", action="store_true", help="print JSON lines")

    for each in listing, compare, export:
        attempt_option(each, "last", "all")

    serve = command("serve", "server.command:serve", "Serve the runs' pages to a browser, live.")
    serve.set_defaults(dir=Path() if folder == Path(settings.DEFAULT_DIR) else folder)
    port = _typed(parsing.count_within(0, 65535), "a port from 1 to 65535, or 0 for any that is free")
    serve.add_argument("--port", type=port, metavar="N", help="by default the first free one from 6116 on")
    host = _typed(lambda text: parsing.text(text).strip("[]"), "an address or a host name")
    listens = "the address to listen on; by default 127.0.0.1. Any that is not loopback needs a token"
    serve.add_argument("--host", type=host, default="127.0.0.1", metavar="H", help=listens)
    serve.add_argument("--token", action="store_true", help="ask for a token on loopback too, as on a shared machine")

    replay = command("replay", "replay.command:replay", "Send a run to the OTLP endpoint, with its original times.")
    replay.add_argument("run", nargs="?", type=_run, metavar="RUN", help=f"{_RUN}; by default the latest")
    _prune_options(command("prune", "cli.prune:prune", "Delete old records, after showing which."))
    doctor = command("doctor", "cli.doctor:doctor", "Check the frameworks, GPUs, settings and endpoint.")
    doctor.add_argument("--measure-peak", action="store_true", help="measure FLOP/s, for OTEL_TRAIN_PEAK_FLOPS")
    _drill_options(command("drill", "drill.command:drill", "Stage faults in a tiny job, and check the report of each."))

    stack = command(
        "stack", "cli.stack:init", "Write the configuration for a Collector, Prometheus, Grafana and the alerts."
    )
    stack.add_argument("action", choices=["init"], help="write the files")
    stack.add_argument("folder", type=_path, metavar="DIR", help="the folder to write to; created if needed")
    address = _typed(parsing.base_address, "a URL with no query, such as https://grafana.example.org")
    stack.add_argument("--grafana-url", type=address, metavar="URL", help="Grafana's address, for the links in alerts")
    stack.add_argument(
        "--force", action="store_true", help="overwrite files that were edited, or are from another release"
    )
    return parser


def _prune_options(prune: argparse.ArgumentParser) -> None:
    age, size = _typed(amounts.age, amounts.AGE), _typed(amounts.size, amounts.SIZE)
    prune.add_argument("--older-than", type=age, metavar="AGE", help="delete the jobs that ended over this long ago")
    prune.add_argument(
        "--max-size", type=size, metavar="SIZE", help="delete the oldest jobs until the rest fit in this"
    )
    prune.add_argument(
        "--assume-dead-after",
        type=age,
        metavar="AGE",
        help="take a run of another machine for dead if it has no end, and has written nothing for this long",
    )
    consent = prune.add_mutually_exclusive_group()
    consent.add_argument("-y", "--yes", action="store_true", help="delete without asking")
    consent.add_argument("-n", "--dry-run", action="store_true", help="only show what would be deleted")
    prune.add_argument("--json", action="store_true", help="print JSON, and never ask")


def _drill_options(drill: argparse.ArgumentParser) -> None:
    drill.epilog = "Start it as you start a training: torchrun --nproc-per-node 8 -m otel_train drill"
    scenes = "hang", "slow", "nan", "kill"
    drill.add_argument(
        "--scene",
        type=_typed(_some_of(*scenes), f"any of {', '.join(scenes)}"),
        action="extend",
        metavar="|".join(scenes),
        help="stage only this fault; repeatable",
    )
    device = _typed(parsing.one_of("cpu", "cuda"), "cpu or cuda")
    drill.add_argument("--device", type=device, metavar="cpu|cuda", help="by default cuda, if PyTorch sees a GPU")
    backend = _typed(lambda text: parsing.text(text).lower(), "a backend's name, such as nccl")
    drill.add_argument("--backend", type=backend, metavar="NAME", help="by default nccl on GPUs, and otherwise gloo")
    drill.add_argument(
        "--ranks",
        type=_typed(parsing.count_within(2, 64), "a whole number from 2 to 64"),
        metavar="N",
        help="with no launcher, how many ranks to start; by default one for each GPU, and at least 2",
    )
    drill.add_argument("--keep", type=_path, metavar="DIR", help="keep each scene's records and stderr in this folder")
    drill.add_argument("--export", action="store_true", help="export to the OTLP endpoint, so that real alerts fire")
    drill.add_argument(
        "--hold",
        type=_typed(parsing.duration, settings.DURATION.accepted),
        metavar="DURATION",
        help="keep the hang and the slow rank going for this long; by default 5m with --export",
    )
    drill.add_argument(
        "--timeout",
        type=_typed(parsing.positive_duration, settings.TIMEOUT.accepted),
        default=120.0,
        metavar="DURATION",
        help="the longest wait for a rank to answer, or for the job to start or finish; by default 2m",
    )
    drill.add_argument("--json", action="store_true", help="print JSON")


def _some_of(*choices: str) -> Callable[[object], list[object]]:
    return lambda text: [parsing.one_of(*choices)(each) for each in parsing.names(text)]


def _path(text: str) -> Path:
    """The shell leaves the `~` of `--dir=~/runs` as it is."""
    return Path(os.path.expanduser(text))


def _run(text: str) -> str:
    return str(_path(text)) if os.path.exists(_path(text)) and text.startswith("~") else text


def _typed(parse: Callable[[object], Any], accepted: str) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {accepted}, not {text!r}") from None

    return checked
