"""The memory and CPU limits that Slurm, Kubernetes or Docker has set for this process, in either version of cgroups."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_NO_LIMIT = 2**60  # version 1 has a huge number for none
_MEMORY_FILES = ("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


class Memory(NamedTuple):
    limit: int
    available: int


class Quota(NamedTuple):
    cpus: float
    used: float | None  # CPU seconds so far


class ControlGroup:
    def __init__(self, root: Path = Path("/")) -> None:
        self._folders = {controller: list(_folders(root, controller)) for controller in ("memory", "cpu")}

    def memory(self) -> list[Memory]:
        """One for each level that has a limit. The file cache counts as available."""
        found = []
        for folder in self._folders["memory"]:
            for limit_file, usage_file, prefix in _MEMORY_FILES:
                with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no number
                    if (limit := int((folder / limit_file).read_text())) < _NO_LIMIT:
                        figures = _table(folder / "memory.stat")
                        cache = figures[f"{prefix}active_file"] + figures[f"{prefix}inactive_file"]
                        used = int((folder / usage_file).read_text()) - cache
                        found.append(Memory(limit, min(limit, max(0, limit - used))))
        return found

    def quota(self) -> Quota | None:
        """The tightest."""
        found = []
        for folder in self._folders["cpu"]:
            with contextlib.suppress(OSError, ValueError, KeyError):
                quota, period = map(int, (folder / "cpu.max").read_text().split())
                found.append(Quota(quota / period, _table(folder / "cpu.stat")["usage_usec"] / 1e6))
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int((folder / f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
                if quota > 0:
                    usage = folder / "cpuacct.usage"  # only where the two controllers are mounted together
                    found.append(Quota(quota / period, int(usage.read_text()) / 1e9 if usage.exists() else None))
        return min(found, key=lambda each: each.cpus, default=None)


def _folders(root: Path, controller: str) -> Iterator[Path]:
    """The process's own and those above it, whose limits hold too. In a container only the top one may exist."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
                yield from (top / each for each in (own, *own.parents) if (top / each).is_dir())


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
