"""`doctor`: checks what a training here would depend on, and gives the fix for each problem."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import threading
from argparse import Namespace
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

import pynvml
from rich.console import RenderableType

from otel_train._internal.cli import matmul, private_names, terminal
from otel_train._internal.hardware import gpus, nvml
from otel_train._internal.hardware.peaks import COMPUTE_TYPES, peak_flops
from otel_train._internal.replay import otlp
from otel_train._internal.schema import features, releases, settings
from otel_train._internal.util.diagnostics import described
from otel_train._internal.util.wording import flop_rate

_PROBE_SECONDS = 3.0
# The other standard variables can hold secrets.
_SHOWN_VARIABLES = (
    "_EXPORTER",
    "_PROTOCOL",
    "_INTERVAL",
    "_INSECURE",
    "_DISABLED",
    "_INSTRUMENTATIONS",
    "SERVICE_NAME",
)


class Check(NamedTuple):
    found: str
    fix: str | None = None  # only for a problem


def doctor(options: Namespace) -> int:
    sections = {
        "Frameworks": _frameworks,
        "Features": _features,
        "GPUs": _gpus,
        "Settings": _settings,
        "Endpoint": _endpoint,
    }
    if options.measure_peak:
        sections["Measured peaks"] = _measured_peaks
    problems = 0
    for title, check in sections.items():
        rows: list[list[RenderableType]] = []
        for found, fix in check():
            problems += fix is not None
            rows.append([" ", terminal.plain("problem", "red") if fix else terminal.plain("ok", "green"), found])
            rows += [[" ", terminal.plain("fix", "bold"), fix]] if fix else []
        terminal.show(terminal.plain(title, "bold"), terminal.table(["", "", ""], rows))
    return int(problems > 0)


def _frameworks() -> Iterator[Check]:
    """By their metadata: importing them takes long, and may start a GPU."""
    versions = {package: version for package in releases.SUPPORTED if (version := _version(package))}
    for package, version in versions.items():
        needed = releases.needed_instead(package, version)
        yield Check(
            f"{package} {version}{' is not supported' * bool(needed)}",
            needed and f"install {needed}, or use @traced_step",
        )
    if not versions:
        yield Check(f"none is installed for {sys.executable}; @traced_step needs none")
    distros = sorted({each.value for each in metadata.entry_points(group="opentelemetry_distro")})
    if len(distros) > 1 and not os.environ.get("OTEL_PYTHON_DISTRO"):
        yield Check(f"the first of these OpenTelemetry distros wins: {', '.join(distros)}", "set OTEL_PYTHON_DISTRO")
    launcher, scripts = shutil.which("opentelemetry-instrument"), Path(sys.executable).parent
    if launcher and (scripts / Path(launcher).name).exists() and not scripts.samefile(Path(launcher).parent):
        yield Check(f"{launcher} is another environment's", f"put {scripts} first on PATH")


def _features() -> Iterator[Check]:
    packages = [
        package
        for package in dict.fromkeys(feature.package for feature in features.TABLE)
        if util.find_spec(package)
        and not (package in releases.SUPPORTED and releases.needed_instead(package, _version(package) or ""))
    ]
    for package, lost, error in private_names.check(packages):
        for feature, name in lost.items():
            yield Check(features.switched_off(feature, name), f"upgrade otel-train, or use an earlier {package}")
        if error:
            yield Check(f"{package} could not be checked: {error}")
        elif not lost:
            yield Check(f"{package} has every private name that we use")
    if not packages:
        yield Check("there is no supported framework to check")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _gpus() -> Iterator[Check]:
    answers: list[list[str | None] | Exception] = []

    def ask() -> None:
        try:
            answers.append([each.name for each in nvml.find(None)])
        except pynvml.NVMLError as error:
            answers.append(error)

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(gpus.HUNG_SECONDS * 3)
    if not answers:
        yield Check("NVIDIA's driver does not answer", "see what nvidia-smi says; the node may need a restart")
    elif isinstance(names := answers[0], Exception):
        absent = getattr(names, "value", None) == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        yield (
            Check("no NVIDIA driver, so no GPU figures")
            if absent
            else Check(f"NVML: {names}", "see what nvidia-smi says")
        )
    elif not names:
        yield Check("the driver shows no GPU to this process; CUDA_VISIBLE_DEVICES may hide them")
    else:
        for name in dict.fromkeys(names):
            yield _peaks(f"{names.count(name)} x {name or 'an unnamed GPU'}", name)


def _peaks(title: str, name: str | None) -> Check:
    if given := settings.from_environment(os.environ)[0].peak_flops:
        return Check(f"{title}: {flop_rate(given)}, as set")
    if known := [f"{kind} {flop_rate(peak)}" for kind in COMPUTE_TYPES if (peak := peak_flops(name or "", kind))]:
        return Check(f"{title}: {', '.join(known)}")
    fix = f"set {settings.variable('peak_flops')} from its datasheet, or from `otel-train doctor --measure-peak`"
    return Check(f"{title}: no peak is known, so there is no MFU", fix)


def _settings() -> Iterator[Check]:
    chosen, complaints = settings.from_environment(os.environ)
    for complaint in complaints:
        yield Check(complaint, "correct it or unset it")
    if settings.sdk_disabled(os.environ):
        yield Check("OTEL_SDK_DISABLED turns everything off", "unset it")
    for name in settings.TABLE:
        value = getattr(chosen, name)
        if value is not None and settings.TABLE[name].form.is_secret:
            yield Check(f"{settings.variable(name)} is set")
        elif value != getattr(settings.Settings(), name):
            yield Check(f"{settings.variable(name)}={','.join(value) if isinstance(value, tuple) else value}")
    for name, value in sorted(os.environ.items()):
        if name.startswith("OTEL_") and not name.upper().startswith(settings.PREFIX):
            yield Check(f"{name}={value}" if name.endswith(_SHOWN_VARIABLES) else f"{name} is set")
    yield Check("every other setting has its default")
    yield _records(settings.records_folder(chosen))


def _records(folder: Path | None) -> Check:
    if folder is None:
        return Check("no run records are kept")
    try:
        with tempfile.TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())) as probe:
            probe.write(b"\n")
    except OSError as error:
        return Check(f"records can't be written in {folder}: {error.strerror}", f"set {settings.variable('dir')}")
    return Check(f"records go to {folder}")


def _endpoint() -> Iterator[Check]:
    if not (endpoints := otlp.endpoints(_PROBE_SECONDS)):
        yield Check("none is set; opentelemetry-instrument will try localhost, and the record needs none")
    verdicts: dict[tuple[str, str], Check] = {}
    for signal, endpoint in endpoints.items():
        server = endpoint.protocol, endpoint.shown.removesuffix(f"/v1/{signal.lower()}")
        if server in verdicts:  # it has failed for another signal
            continue
        try:
            endpoint.probe()
            yield Check(f"{endpoint.shown} takes {signal.lower()} over {endpoint.protocol}")
        except otlp.NotAccepted as error:
            check = Check(
                f"{endpoint.shown} takes no {signal.lower()} over {endpoint.protocol}: {error}", _fix(endpoint, error)
            )
            verdicts.update({} if error.unknown_there else {server: check})
            yield check


def _fix(endpoint: otlp.Endpoint, error: otlp.NotAccepted) -> str:
    if error.denied:
        return "give its credentials in OTEL_EXPORTER_OTLP_HEADERS"
    for protocol in (each for each in (otlp.GRPC, otlp.HTTP) if each != endpoint.protocol):
        try:
            otlp.Endpoint(endpoint.signal, protocol, _PROBE_SECONDS).probe()
            return f"it speaks {protocol}; set OTEL_EXPORTER_OTLP_PROTOCOL={protocol}"
        except otlp.NotAccepted:
            continue
    if error.unknown_there:
        return f"check the endpoint's path, or set OTEL_{endpoint.signal}_EXPORTER=none"
    if "://" not in endpoint.shown:
        return "begin the endpoint with http://, or with https:// for TLS"
    return "start the collector, or correct OTEL_EXPORTER_OTLP_ENDPOINT: gRPC is usually on port 4317, and HTTP on 4318"


def _measured_peaks() -> Iterator[Check]:
    measured = False
    try:
        for device, kind, rate in matmul.measure():
            measured = True
            listed = peak_flops(device, kind)
            use = f"the table has {flop_rate(listed)}" if listed else f"{settings.variable('peak_flops')}={rate:.3g}"
            yield Check(f"{device}, {kind}: {flop_rate(rate)}; {use}")
    except Exception as error:  # whatever a framework or its driver raises
        yield Check(f"the measurement failed: {described(error)}", "free the device, and try again")
        return
    if measured:
        yield Check("a measured rate is below the datasheet's peak, so an MFU against it comes out higher")
    else:
        yield Check("there is no framework to measure with", "install PyTorch or JAX")
