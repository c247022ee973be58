"""The `OTEL_TRAIN_*` settings: one table, parsed into one frozen object."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from otel_train._internal.schema import mistakes, parsing
from otel_train._internal.util.diagnostics import warn_once
from otel_train._internal.util.redaction import WITHHELD, redacted

PREFIX = "OTEL_TRAIN_"
_LIKE_PREFIX = re.compile(r"OTEL[_-]?TR(AI|IA|A)N(ING|ER|S)?[_-]")
# What follows a Service's name in the variables that Kubernetes makes for it, and then the value.
_SERVICE_LINK = (
    r"_(SERVICE_HOST=[0-9a-fA-F.:]+|SERVICE_PORT(_[A-Z0-9_]+)?=[0-9]+|PORT=(tcp|udp|sctp)://\S+"
    r"|PORT_[0-9]+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=\S+)$"
)
SIGNALS = ("TRACES", "METRICS", "LOGS")
DEFAULT_DIR, NOWHERE = ".otel-train", "none"
HUNG_EXIT_CODE = 124  # as that of `timeout`
HUNG_ERROR = "HungJob"
AUTOSTART = f"{PREFIX}AUTOSTART"  # not in the table: it is read as Python starts, so no argument or flag could set it

# Hydra, Ray and others change folder before the first step.
first_folder = "."
with contextlib.suppress(OSError):  # it has been removed
    first_folder = os.getcwd()


class Settings(NamedTuple):
    run_name: str | None = None
    run_id: str | None = None
    job_id: str | None = None
    team: str | None = None
    total_steps: int | None = None
    samples_per_step: int | None = None
    tokens_per_step: int | None = None
    flops_per_step: float | None = None
    flops_per_token: float | None = None
    peak_flops: float | None = None
    price_per_hour: float | None = None
    currency: str = "USD"
    on_nonfinite: str = "report"
    watch: tuple[str, ...] | None = None
    skip_checks: tuple[str, ...] | None = None
    inspect_step: int | None = None
    spike_window: int = 100
    spike_tolerance: float = 7.0
    stall_timeout: float | None = None
    first_step_timeout: float | None = None
    evaluation_timeout: float | None = None
    checkpoint_timeout: float | None = None
    idle_timeout: float = 300.0
    end_hung_after: float | None = None
    webhook_url: str | None = None
    capture_config: bool = True
    allow: tuple[str, ...] | None = None
    step_spans: str = "auto"
    dir: str = DEFAULT_DIR
    profile: tuple[str, ...] | None = None
    profile_steps: int = 3
    profile_ranks: tuple[str, ...] | None = None
    prometheus_port: int | None = None
    prometheus_host: str = "127.0.0.1"
    summary: bool = True
    exit_timeout: float = 3.0
    strict: bool = False
    hardware_factor: float | None = None  # of a `TransformerFlops`: its hardware FLOPs for each model FLOP

    def __repr__(self) -> str:
        return f"Settings({self._asdict() | {'webhook_url': self.webhook_url and WITHHELD}})"


class Form(NamedTuple):
    parse: Callable[[object], object]
    accepted: str
    doubt: Callable[[object], str | None] = lambda _: None  # for a value that could be meant in two ways
    is_secret: bool = False  # no message shows it


class Setting(NamedTuple):
    form: Form
    meaning: str


TEXT = Form(parsing.text, "any text that is not empty")
WHOLE_NUMBER = Form(parsing.whole_number, "a whole number from 0")
COUNT = Form(parsing.count, "a whole number from 1, such as 20000, 20_000, 2e4 or 20k")
FLOPS = Form(parsing.flops, "a positive number, such as 6e9 or 6G")
PEAK = Form(parsing.peak_flops, "a number of FLOP/s from 1e6, such as 312e12 or 312T")
DURATION = Form(parsing.duration, "a duration, such as 90, 90s, 500ms, 5m or 01:30:00")
TIMEOUT = Form(parsing.positive_duration, "a duration above 0, such as 90, 90s, 5m or 01:30:00")
SWITCH = Form(parsing.switch, "true or false (also on/off, yes/no, 1/0)")
_CHECKS = *mistakes.KINDS, mistakes.LAYERS, mistakes.HOT_LINES

TABLE = {
    "run_name": Setting(
        TEXT,
        "The run's name, which stays the same across restarts. The default is the Slurm job's name, or else the name "
        "that the trainer gives, or else the script's name.",
    ),
    "run_id": Setting(
        TEXT,
        "The run's id. Give all ranks the same id, and use a new id for each launch. By default the ranks "
        "[agree on an id](ranks.md#the-run-id). Later runs in the same process get `-2`, `-3` and so on appended.",
    ),
    "job_id": Setting(
        TEXT,
        "Marks runs as restarts of one job, for the alerts. Use the same value for every restart, and a different "
        "value for each job. The default is the Slurm job's id. The report has "
        "[rules of its own](jobs.md#when-runs-are-joined).",
    ),
    "team": Setting(TEXT, "The team that owns the run, for routing alerts and adding up costs."),
    "total_steps": Setting(
        COUNT, "The step number at which training will end, for the ETA. Replaces the inferred number."
    ),
    "samples_per_step": Setting(COUNT, "The samples in one step on this rank. Replaces the inferred count."),
    "tokens_per_step": Setting(COUNT, "The tokens in one step on this rank. Replaces the inferred count."),
    "flops_per_step": Setting(FLOPS, "The model FLOPs of one step on this rank. Replaces the counted FLOPs."),
    "flops_per_token": Setting(
        FLOPS, "The model FLOPs for one token, forward and backward together. Replaces the counted FLOPs."
    ),
    "peak_flops": Setting(
        PEAK, "One device's dense peak FLOP/s, for MFU. Replaces the value in the built-in table, if there is one."
    ),
    "price_per_hour": Setting(
        Form(parsing.price, "a number from 0, such as 2.49"),
        "The price of one device for one hour, for the run's cost. A rank with no accelerator counts as one device.",
    ),
    "currency": Setting(
        Form(parsing.currency, "a code of 2 to 16 letters, such as EUR"), "The currency of the price per hour."
    ),
    "on_nonfinite": Setting(
        Form(parsing.one_of("report", "raise"), "report or raise"),
        "What to do when the loss or a watched value is NaN or infinite. `report` sends an event and lets training go "
        "on. `raise` also stops the run with `NonFiniteError`.",
    ),
    "watch": Setting(
        Form(parsing.names, "names or patterns with commas between, such as gradient_norm,val/*"),
        "Logged values to check for NaN and infinity, in addition to the loss. The names are case-sensitive.",
    ),
    "skip_checks": Setting(
        Form(parsing.some_of(*_CHECKS), f"all, or some of these with commas between: {', '.join(_CHECKS)}"),
        "[Checks for silent mistakes](mistakes.md) to switch off, for a training that breaks their rule on purpose. "
        "`layers` stops the reading of [each layer's norms](layers.md), "
        "and `hot_lines` the [sampling of lines](speed.md#the-lines-that-take-the-time).",
    ),
    "inspect_step": Setting(
        COUNT,
        "For a rerun: [find where the NaN of this step began](layers.md#on-a-gpu). That step and the step before "
        "wait for the device.",
    ),
    "spike_window": Setting(
        Form(parsing.count_within(20, 100_000), "a whole number from 20 to 100,000"),
        "How many recent losses a new loss is compared with, to detect a spike.",
    ),
    "spike_tolerance": Setting(
        Form(parsing.positive_number, "a number above 0, such as 7"),
        "How far a loss must rise above the recent losses to be a spike, in standard deviations of their noise.",
    ),
    "stall_timeout": Setting(
        TIMEOUT,
        "How long a step may make no progress before a stall is reported. By default the limit "
        "[follows the run's usual step time](trouble.md#stalls).",
    ),
    "first_step_timeout": Setting(
        TIMEOUT, "How long the first step, or a compilation, may make no progress before a stall is reported."
    ),
    "evaluation_timeout": Setting(
        TIMEOUT, "[How long an evaluation may take](trouble.md#stalls) before a stall is reported."
    ),
    "checkpoint_timeout": Setting(TIMEOUT, "How long a save or a load may take before a stall is reported."),
    "idle_timeout": Setting(
        TIMEOUT,
        "How long to wait, after the script has left its training loop, before closing the run. A run that `init()` "
        "began stays open.",
    ),
    "end_hung_after": Setting(
        Form(parsing.or_off(parsing.positive_duration), f"{TIMEOUT.accepted}; or off"),
        f"[End a job](acting.md#ending-a-hung-job) that has hung for this long, with exit code {HUNG_EXIT_CODE}.",
    ),
    "webhook_url": Setting(
        Form(parsing.or_off(parsing.web_address), "a URL that begins with https:// or http://; or off", is_secret=True),
        "A [webhook](acting.md#a-webhook), such as Slack's or Discord's, that gets a message for each finding and when "
        "the run ends.",
    ),
    "capture_config": Setting(
        SWITCH,
        "Whether to record [what was run](learning.md#what-was-run): the script's options, the git commit and the "
        "packages' versions.",
    ),
    "allow": Setting(
        Form(parsing.names, "names or patterns with commas between, such as notes,prompt.*"),
        "Hyperparameters to report even though they would be [withheld as possible secrets](secrets.md).",
    ),
    "step_spans": Setting(
        Form(parsing.one_of("auto", "all", "none"), "auto, all or none"),
        "Which steps get a span. `auto` keeps [a sample of the steps, and the unusual steps](measuring.md#spans).",
    ),
    "dir": Setting(
        Form(parsing.folder, "a path, or none"),
        "The folder for the runs' records, or `none` to write no record. A relative path is taken from the folder "
        "that the process started in.",
    ),
    "profile": Setting(
        Form(
            parsing.profile_triggers,
            "step numbers, ranges, signal, SIGUSR1, SIGUSR2 or slow, such as 100,500-509,slow",
            parsing.doubt_about_steps,
        ),
        "When to [profile a few steps](profiling.md) with `torch.profiler`.",
    ),
    "profile_steps": Setting(
        Form(parsing.count_within(1, 1000), "a whole number from 1 to 1,000"), "How many steps each profile covers."
    ),
    "profile_ranks": Setting(
        Form(parsing.ranks, "all, or ranks with commas between"),
        "Which ranks are profiled. The default is rank 0, and any rank that receives the profiling signal.",
    ),
    "prometheus_port": Setting(
        Form(parsing.count_within(1, 65_535), "a port from 1 to 65535"),
        "Serve the metrics for Prometheus to scrape. Each rank adds its local rank to this port: with 9400, local "
        "rank 3 listens on 9403. Ranks with no local rank of their own take "
        "[the next free port](ranks.md#a-port-for-each-rank).",
    ),
    "prometheus_host": Setting(
        TEXT, "The address on which the metrics are served. 0.0.0.0 lets anyone on the network read them."
    ),
    "summary": Setting(SWITCH, "Whether rank 0 prints a summary on stderr at the end of a run."),
    "exit_timeout": Setting(
        DURATION, "The longest time to wait for the last telemetry to be sent. `finish()` and exit share this time."
    ),
    "strict": Setting(SWITCH, "Raise otel-train's internal errors instead of warning about them. For debugging."),
}


def variable(name: str) -> str:
    return PREFIX + name.upper()


def from_environment(environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """The settings, and one complaint for each variable that is malformed or unknown, and so left out, or in doubt."""
    values: dict[str, Any] = {}
    complaints = []
    for key in sorted(environ.keys() - {AUTOSTART}):
        if not (prefix := _LIKE_PREFIX.match(key.upper())) or not parsing.unquoted(typed := environ.get(key, "")):
            continue
        if is_service_link(key, typed):
            continue
        name = key[prefix.end() :].lower()
        if name not in TABLE or prefix[0] != PREFIX:
            hint = f"; did you mean {variable(guess)}?" if (guess := _likeliest(name)) else ""
            complaints.append(f"ignoring {key}: there is no such setting{hint}")
            continue
        form = TABLE[name].form
        try:
            values[name] = form.parse(typed)
        except ValueError:
            shown = key if form.is_secret else f"{key}={redacted(typed)[:60]!r}"
            complaints.append(f"ignoring {shown}: expected {form.accepted}")
            continue
        if doubt := form.doubt(typed):
            complaints.append(f"{key}: {doubt}")
    return Settings(**values), complaints


def is_service_link(key: str, value: str) -> bool:
    """A Service named otel-train-prometheus gives every pod beside it OTEL_TRAIN_PROMETHEUS_PORT=tcp://10.0.0.7:80."""
    return re.search(_SERVICE_LINK, f"{key}={value}") is not None


def _likeliest(name: str) -> str | None:
    """The first setting that has all its words, or else the closest in spelling."""
    import difflib

    words = set(re.split("[_-]+", name))
    containing = [each for each in TABLE if words <= set(each.split("_"))]
    return next(iter([name] * (name in TABLE) or containing or difflib.get_close_matches(name, TABLE, n=1)), None)


def checked_argument(name: str, value: object, form: Form, function: str = "init") -> Any:
    """The parsed value of an argument; raises with a message that names it."""
    if value is None or (isinstance(value, str) and not parsing.unquoted(value)):
        return None
    try:
        parsed = form.parse(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        shown = "..." if form.is_secret else repr(value)
        raise kind(f"otel_train.{function}({name}={shown}): expected {form.accepted}") from None
    if doubt := form.doubt(value):
        warn_once(f"{function}({name}=...): {doubt}")
    return parsed


def records_folder(settings: Settings) -> Path | None:
    return None if settings.dir == NOWHERE else Path(first_folder, settings.dir)


def otlp_variable(environ: Mapping[str, str], signal: str, name: str) -> str:
    """A standard exporter setting: the signal's own, else the one for all signals."""
    value = environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or environ.get(f"OTEL_EXPORTER_OTLP_{name}")
    return (value or "").strip()


def endpoint_named(environ: Mapping[str, str], *signals: str) -> bool:
    return any(otlp_variable(environ, signal, "ENDPOINT") for signal in signals or SIGNALS)


def exports_otlp(environ: Mapping[str, str], signal: str) -> bool:
    return "otlp" in (environ.get(f"OTEL_{signal}_EXPORTER", "").strip().lower() or "otlp")


def sdk_disabled(environ: Mapping[str, str]) -> bool:
    try:
        return parsing.switch(environ.get("OTEL_SDK_DISABLED", "false"))
    except ValueError:
        return False
