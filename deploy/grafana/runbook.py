"""Reads docs/alerts.md, so that the alerts and the Runbook dashboard say what that page does."""

import re
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[2] / "docs" / "alerts.md"


class Entry(NamedTuple):
    panel: int
    text: str  # Markdown
    action: str  # its last paragraph, as plain text


def entries() -> dict[str, Entry]:
    found = {}
    sections = re.findall(r"(?ms)^### (Training\w+)\n(.*?)(?=^#|\Z)", PAGE.read_text(encoding="utf-8"))
    for panel, (name, text) in enumerate(sections, 1):
        text = re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", text.strip())  # the other pages are not in Grafana
        found[name] = Entry(panel, text, " ".join(text.rpartition("\n\n")[2].replace("`", "").split()))
    return found
