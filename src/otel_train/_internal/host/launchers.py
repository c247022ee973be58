"""The variables that torchrun, Horovod, Open MPI and Slurm set."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

from otel_train._internal.util.diagnostics import printable

_VARIABLES = {  # rank, world size, local rank, node rank; the innermost launcher first
    "torch": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK"),
    "horovod": ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_CROSS_RANK"),
    "open_mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", ""),
    # SLURM_NTASKS is the allocation's, and is set in a shell that srun did not multiply.
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NODEID"),
}
_NOT_JOB_NAMES = {"bash", "sh", "zsh", "csh", "tcsh", "ksh", "fish", "dash", "interactive", "wrap", "sbatch"}
_COMMANDS = {"python", "python3", "opentelemetry-instrument", "torchrun"}  # with no name given, Slurm uses these


class Place(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    node_rank: int | None = None


class Job(NamedTuple):
    id: str | None
    name: str | None
    array_id: str | None
    array_task: int | None
    partition: str | None
    account: str | None


def places(environ: Mapping[str, str]) -> dict[str, Place]:
    """By launcher, the innermost first."""
    found = {}
    for launcher, names in _VARIABLES.items():
        rank, size, local_rank, node_rank = (integer(environ, name) for name in names)
        if rank is not None and size is not None and rank < size:
            found[launcher] = Place(rank, size, local_rank, node_rank)
    return found


def launch_marks(environ: Mapping[str, str], place: Place) -> list[str] | None:
    """Values that all ranks of this launch have, and no other launch has."""
    found = places(environ)
    agreeing = {launcher for launcher, other in found.items() if other[:2] == place[:2]}

    def values(*names: str) -> list[str] | None:
        return [environ[name] for name in names] if all(environ.get(name) for name in names) else None

    step = values("SLURM_JOB_ID", "SLURM_STEP_ID")
    slurm = step and [*step, *(environ.get(f"SLURM_{name}", "") for name in ("CLUSTER_NAME", "RESTART_COUNT"))]
    if (restarts := environ.get("TORCHELASTIC_RESTART_COUNT")) is not None:
        nodes = integer(environ, "GROUP_WORLD_SIZE")
        if nodes == 1:
            # The agent names each attempt's folder, even where it keeps no logs.
            folder = PurePath(environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent
            return [socket.gethostname(), str(folder), str(os.getppid()) * (not folder.name), restarts]
        # Each agent counts restarts by itself, so they agree only before the first.
        by_srun = "slurm" in found and found["slurm"].world_size == nodes
        return slurm if by_srun and environ.get("TORCHELASTIC_MAX_RESTARTS") == "0" else None
    if "open_mpi" in agreeing:
        return values("OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri") or values("PMIX_NAMESPACE")
    if "slurm" in agreeing:
        return slurm
    if "horovod" in agreeing:
        return values("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT")
    return None


def host_ranks(environ: Mapping[str, str]) -> tuple[int, int] | None:
    """The first and the last rank on this machine. Only torchrun is sure to number them in one block."""
    rank, local_rank, count = (integer(environ, name) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if rank is None or local_rank is None or not count or local_rank > rank:
        return None
    return rank - local_rank, rank - local_rank + count - 1


def restart_count(environ: Mapping[str, str]) -> int | None:
    by_torchrun = integer(environ, "TORCHELASTIC_RESTART_COUNT")
    by_slurm = integer(environ, "SLURM_RESTART_COUNT")
    return by_torchrun if by_torchrun or by_slurm is None else by_slurm


def job(environ: Mapping[str, str]) -> Job:
    def text(name: str) -> str | None:
        return printable(environ.get(f"SLURM_{name}", "").strip()) or None

    name = text("JOB_NAME")
    return Job(
        id=text("JOB_ID"),
        name=None if name is None or PurePath(name).name in _NOT_JOB_NAMES | _COMMANDS else name,
        array_id=text("ARRAY_JOB_ID"),
        array_task=integer(environ, "SLURM_ARRAY_TASK_ID"),
        partition=text("JOB_PARTITION"),
        account=text("JOB_ACCOUNT"),
    )


def integer(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None
