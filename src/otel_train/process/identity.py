"""Who this run is: its id, name and rank."""

from __future__ import annotations

import os
import socket
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

from otel_train.diagnostics import printable, warn_once
from otel_train.settings import Settings, variable

_NOT_JOB_NAMES = {"bash", "sh", "zsh", "csh", "tcsh", "ksh", "fish", "dash", "interactive", "wrap", "sbatch"}
_LAUNCHERS = (  # rank, world size, local rank
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    # SLURM_NTASKS is the allocation's, and is set in a shell that srun did not multiply.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


@dataclass(frozen=True)
class Identity:
    run_id: str
    name: str
    rank: int
    world_size: int
    local_rank: int | None
    host: str
    job_id: str | None


def identify(settings: Settings, ordinal: int, rank: int | None, world_size: int | None) -> Identity:
    """`ordinal` counts this process's runs from 1. A rank or world size given here outranks the launcher's."""
    found_rank, found_size, local_rank = _from_launcher(os.environ)
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        found_rank, found_size = distributed.get_rank(), distributed.get_world_size()
    rank = found_rank if rank is None else rank
    world_size = max(world_size or found_size, rank + 1)
    if settings.run_id is not None:
        run_id = settings.run_id if ordinal == 1 else f"{settings.run_id}-{ordinal}"
    else:
        run_id = uuid.uuid4().hex[:16]
        if world_size > 1 and rank == 0:
            warn_once(f"each rank has a run id of its own; set {variable('run_id')} to give them one")
    return Identity(
        run_id=printable(run_id),
        name=printable(settings.run_name or _job_name(os.environ) or _script_name()),
        rank=rank,
        world_size=world_size,
        local_rank=0 if world_size == 1 else local_rank,
        host=printable(socket.gethostname()),
        job_id=printable(os.environ.get("SLURM_JOB_ID", "")) or None,
    )


def _from_launcher(environ: Mapping[str, str]) -> tuple[int, int, int | None]:
    for names in _LAUNCHERS:
        rank, size, local_rank = (_integer(environ.get(name, "")) for name in names)
        if rank is not None and size is not None and rank < size:
            return rank, size, local_rank
    return 0, 1, None


def _integer(text: str) -> int | None:
    return int(text) if text.strip().isdecimal() and len(text) < 10 else None


def _job_name(environ: Mapping[str, str]) -> str | None:
    name = environ.get("SLURM_JOB_NAME", "").strip()
    program = PurePath(name).name
    # With no name given, Slurm uses the command's.
    unnamed = program in _NOT_JOB_NAMES or program in (
        "python",
        "python3",
        "opentelemetry-instrument",
        "torchrun",
    )
    return None if unnamed else name


def _script_name() -> str:
    if "ipykernel" in sys.modules:
        return PurePath(os.environ.get("JPY_SESSION_NAME", "")).stem or "notebook"
    main = sys.modules.get("__main__")
    if name := getattr(getattr(main, "__spec__", None), "name", "").removesuffix(".__main__"):
        return str(name)
    return PurePath(getattr(main, "__file__", "python")).stem.strip("<>")
