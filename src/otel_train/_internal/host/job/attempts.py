"""The job that a run is one attempt of, and whose it is."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from otel_train._internal.host.job import launchers
from otel_train._internal.schema.settings import Settings
from otel_train._internal.util.diagnostics import printable

_NOT_JOB_NAMES = {"bash", "sh", "zsh", "csh", "tcsh", "ksh", "fish", "dash", "interactive", "wrap", "sbatch"}
_COMMANDS = {"python", "python3", "opentelemetry-instrument", "torchrun"}  # with no name given, Slurm uses these
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Job(NamedTuple):
    id: str | None = None
    array_id: str | None = None
    array_task: int | None = None
    partition: str | None = None
    account: str | None = None
    user: str | None = None
    namespace: str | None = None
    team: str | None = None
    restarts_left: int | None = None
    key: str | None = None  # the same for its restarts, and for no other job
    attempt: str | None = None  # first, later or unknown

    @property
    def owner(self) -> str | None:
        return self.team or self.user or self.namespace


def job(environ: Mapping[str, str], settings: Settings) -> Job:
    return Job(
        id=printable(settings.job_id) if settings.job_id else _text(environ, "SLURM_JOB_ID"),
        array_id=_text(environ, "SLURM_ARRAY_JOB_ID"),
        array_task=launchers.integer(environ, "SLURM_ARRAY_TASK_ID"),
        partition=_text(environ, "SLURM_JOB_PARTITION"),
        account=_text(environ, "SLURM_JOB_ACCOUNT"),
        user=_text(environ, "SLURM_JOB_USER"),
        namespace=_text(environ, "POD_NAMESPACE") or _mounted_namespace(),
        team=settings.team and printable(settings.team),
        restarts_left=launchers.restarts_left(environ),
    )


def host_name(environ: Mapping[str, str]) -> str:
    """The machine's. In a pod that takes the downward API, since the host name there is the pod's own."""
    in_pod = "KUBERNETES_SERVICE_HOST" in environ and _text(environ, "NODE_NAME")
    return in_pod or printable(socket.gethostname())


def job_name(environ: Mapping[str, str]) -> str | None:
    name = _text(environ, "SLURM_JOB_NAME")
    return None if name is None or PurePath(name).name in _NOT_JOB_NAMES | _COMMANDS else name


def job_marks(environ: Mapping[str, str], settings: Settings, world_size: int) -> tuple[list[str], bool] | None:
    """Values that the job's restarts share, and whether whatever restarts it also counts them."""
    if declared := settings.job_id or environ.get("SKYPILOT_TASK_ID") or environ.get("TRAINING_JOB_NAME"):
        # The pods of an indexed job may be the trials of a sweep.
        return [declared, environ.get("JOB_COMPLETION_INDEX", "") * (world_size == 1)], False
    if slurm := environ.get("SLURM_JOB_ID"):  # each task of an array has its own, and keeps it when it is requeued
        return [environ.get("SLURM_CLUSTER_NAME", ""), slurm], True
    if (rendezvous := environ.get("TORCHELASTIC_RUN_ID")) is None or settings.run_id:
        return None
    if launchers.integer(environ, "GROUP_WORLD_SIZE") == 1:
        return [socket.gethostname(), str(os.getppid())], True
    return [rendezvous, environ.get("MASTER_ADDR", "") * (rendezvous == "none")], True


def _text(environ: Mapping[str, str], name: str) -> str | None:
    return printable(environ.get(name, "").strip()) or None


def _mounted_namespace() -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return printable(_NAMESPACE_FILE.read_text().strip()) or None
    return None
