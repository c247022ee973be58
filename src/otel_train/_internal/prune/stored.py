"""What a folder of records holds, in the units that are kept or deleted whole, and the deleting itself."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from otel_train._internal.records.job import restarts
from otel_train._internal.records.lines import RecordError
from otel_train._internal.records.ranks import Rank
from otel_train._internal.records.run_files import RunFiles, group_by_headers
from otel_train._internal.schema.record_format import CRASH_SUFFIX, CUT_SUFFIX, FILES, HUNG_SUFFIX, SAVES_SUFFIX
from otel_train._internal.schema.settings import DEFAULT_DIR
from otel_train._internal.schema.thresholds import SILENT_SECONDS

LIVE, MAY_BE_LIVE = "it is still running", "it has not recorded its end, and its process can't be seen from here"
_BESIDE_A_RECORD = CRASH_SUFFIX, CUT_SUFFIX, HUNG_SUFFIX, SAVES_SUFFIX, ".draft"
_BESIDE_A_RUN = re.compile(r"profile-rank\d+-step[\d.]+\.json|supervisor\.lock")
_IGNORE_FILE, _IGNORE_ALL = ".gitignore", b"*\n"


@dataclass
class Folder:
    """A run's folder. It has several runs if they were given one id."""

    path: Path
    sizes: dict[str, int] = field(default_factory=dict)  # of the files that otel-train wrote, by name
    runs: list[tuple[RunFiles, Rank]] = field(default_factory=list)  # each with its first rank
    ended: float = 0.0
    why_kept: str | None = None


@dataclass
class Job:
    """The attempts of one job. Without the earlier ones, a report would have the wrong cost and goodput."""

    folders: list[Folder]

    @property
    def size(self) -> int:
        return sum(sum(folder.sizes.values()) for folder in self.folders)

    @property
    def ended(self) -> float:
        return max(folder.ended for folder in self.folders)

    @property
    def why_kept(self) -> str | None:
        reasons = [folder.why_kept for folder in self.folders if folder.why_kept]
        return LIVE if LIVE in reasons else next(iter(reasons), None)

    @property
    def name(self) -> str | None:
        return next((files.header.name for folder in self.folders for files, _ in folder.runs), None)

    @property
    def contents(self) -> dict[Path, dict[str, int]]:
        return {folder.path: folder.sizes for folder in self.folders}


def jobs_in(root: Path, dead_after: float | None) -> list[Job]:
    """The one that ended first comes first. `dead_after`: the silence after which an unseen process counts as gone."""
    places = [root, *_subfolders(root)]
    places += _subfolders(root / DEFAULT_DIR) if root / DEFAULT_DIR in places else []
    folders = {path: folder for path in places if (folder := _read(path, dead_after))}
    jobs = {path: Job([folder]) for path, folder in folders.items()}
    for one, other in _attempts(list(folders.values())):
        if (joined := jobs[one]) is not jobs[other]:
            joined.folders = sorted(joined.folders + jobs[other].folders, key=lambda folder: folder.ended)
            jobs |= {folder.path: joined for folder in joined.folders}
    return sorted({id(job): job for job in jobs.values()}.values(), key=lambda job: job.ended)


def delete(folder: Folder, root: Path) -> None:
    """Files that otel-train did not write stay, and so does their folder."""
    with contextlib.ExitStack() as stack:
        # Each step is opened in turn, so that a folder which has become a link since we looked is not followed.
        descriptors = [os.open(root, os.O_RDONLY | os.O_DIRECTORY)]
        stack.callback(os.close, descriptors[0])
        for part in folder.path.relative_to(root).parts:
            descriptors.append(os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptors[-1]))
            stack.callback(os.close, descriptors[-1])
        # The records go last: if we are stopped halfway, they let the next prune find the rest.
        for name in sorted(folder.sizes, key=lambda name: Path(name).match(FILES)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=descriptors[-1])
        if folder.path == root:
            return
        with contextlib.suppress(OSError):  # it holds something else
            if os.listdir(descriptors[-1]) == [_IGNORE_FILE] and _is_ours(folder.path / _IGNORE_FILE):
                os.unlink(_IGNORE_FILE, dir_fd=descriptors[-1])
            os.rmdir(folder.path.name, dir_fd=descriptors[-2])


def _is_ours(ignore_file: Path) -> bool:
    return not ignore_file.is_symlink() and ignore_file.is_file() and ignore_file.read_bytes() == _IGNORE_ALL


def _subfolders(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(folder / entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
    return []


def _read(path: Path, dead_after: float | None) -> Folder | None:
    folder = Folder(path)
    try:
        with os.scandir(path) as listed:
            entries = {entry.name: entry for entry in listed}
    except OSError:  # such as another user's
        return None
    if not (records := [path / name for name in sorted(entries) if Path(name).match(FILES)]):
        return None
    ours = {each.with_suffix(suffix).name for each in records for suffix in (each.suffix, *_BESIDE_A_RECORD)}
    try:
        if link := next((each for each in records if entries[each.name].is_symlink()), None):
            raise RecordError(f"{link} is a link")
        for name, entry in entries.items():
            if (name in ours or _BESIDE_A_RUN.fullmatch(name)) and entry.is_file(follow_symlinks=False):
                folder.sizes[name] = entry.stat().st_size
        ranks = {record: Rank(record, "latest") for record in records}
        folder.runs = [(files, ranks[files.paths[0]]) for files in group_by_headers(records)]
        folder.ended = max(rank.ended for rank in ranks.values())
        reasons = {_why_kept(rank, dead_after) for rank in ranks.values()}
        folder.why_kept = next((each for each in (LIVE, MAY_BE_LIVE) if each in reasons), None)
    except (RecordError, OSError) as error:  # it may be a rank's first write, or a later release's record
        folder.why_kept = str(error)
    return folder


def _why_kept(rank: Rank, dead_after: float | None) -> str | None:
    """Stricter than the report, which takes a rank on another machine for killed after two minutes of silence."""
    if rank.end is not None or rank.is_alive is False:
        return None
    silence = min(rank.silence, time.time() - rank.path.stat().st_mtime)  # its machine's clock may be behind
    if rank.is_alive or silence < SILENT_SECONDS:
        return LIVE
    return MAY_BE_LIVE if dead_after is None or silence < dead_after else None


def _attempts(folders: list[Folder]) -> Iterator[tuple[Path, Path]]:
    """Pairs of folders whose runs the report shows as one job."""
    launches: defaultdict[Path, list[restarts.Launch]] = defaultdict(list)
    for folder in folders:
        launches[folder.path.parent] += [restarts.Launch(files, rank) for files, rank in folder.runs]
    for first, *later in (job for beside in launches.values() for job in restarts.jobs_among(beside)):
        yield from ((first.files.paths[0].parent, link.files.paths[0].parent) for link in later)
