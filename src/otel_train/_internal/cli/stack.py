"""The `stack init` command: writes the files of a Collector, Prometheus, Alertmanager, Grafana and Jaeger."""

from __future__ import annotations

import shlex
from argparse import Namespace
from pathlib import Path

from otel_train._internal.reports.text import escaped, tell

GRAFANA_URL = "http://localhost:3000"  # where the alerts' links lead, as the rules are shipped
_FILES = Path(__file__).parents[1] / "stack"


def init(options: Namespace) -> int:
    folder, url = options.folder, options.grafana_url or GRAFANA_URL
    wanted = {
        folder / path.relative_to(_FILES): path.read_bytes().replace(GRAFANA_URL.encode(), url.encode())
        for path in sorted(_FILES.rglob("*"))
        if path.is_file()
    }
    try:
        edited = [path for path, content in wanted.items() if path.exists() and path.read_bytes() != content]
        if edited and not options.force:
            more = f" and {len(edited) - 1} more differ" if edited[1:] else " differs"
            tell(f"{edited[0]}{more} from this release's, so nothing was written; give --force, or another folder")
            return 2
        for path, content in wanted.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        tell(f"{error.filename or folder} can't be written: {error.strerror}")
        return 2
    print(escaped(f"Wrote {len(wanted)} files. To start the stack:"))
    print(escaped(f"  docker compose -f {shlex.quote(str(folder / 'compose.yaml'))} up -d"))
    return 0
