"""A program that follows a release's docs keeps working, and a record that the release wrote opens whole.

A name may go only if CHANGELOG.md has an upgrade step for it.
The files under `releases` are never edited.
"""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
from compatibility import surface
from support.fake_record import command, report_of
from support.frameworks import needs

from otel_train._internal.records import ranks

ROOT = Path(__file__).parents[2]
RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, monkeypatch):
    # A record with no end is of a running process until it is old, and this machine's clock may be behind.
    monkeypatch.setattr(ranks, "SILENT_SECONDS", -math.inf)
    return request.param


def assert_kept(released, current):
    required = {fact for fact in released | current if fact.startswith(surface.REQUIRED)}
    upgrade_steps = "".join(re.findall(r"(?ms)^### To upgrade\n(.*?)(?=^#|\Z)", (ROOT / "CHANGELOG.md").read_text()))
    announced = set(re.findall(r"`([^`]+)`", upgrade_steps))
    assert sorted(fact for fact in released - current - required if announced.isdisjoint(fact.split()[1:])) == []
    assert sorted(fact for fact in required - released if f"import {fact.split()[1]}" in released) == []


def facts_of(release):
    return set((release / "surface.txt").read_text().splitlines())


def test_nothing_of_a_released_surface_is_gone(release):
    released = {fact for fact in facts_of(release) if "TelemetryCallback" not in fact}
    kinds = "import keyword entry-point setting command flag json csv exit-code metric span event attribute rule alert"
    assert set(kinds.split()) <= {fact.split()[0] for fact in released}
    assert_kept(released, surface.all_but_callbacks(ROOT, release / "records"))


@pytest.mark.parametrize("framework", surface.WITH_A_CALLBACK)
def test_each_released_callback_is_there(release, run_script, framework):
    needs(framework)
    script = f"import json, surface; print(json.dumps(list(surface.callback({framework!r}))))"
    current = run_script(script, instrumented=False, PYTHONPATH=str(Path(__file__).parent)).said
    released = {fact for fact in facts_of(release) if f".{framework}.TelemetryCallback" in fact}
    assert released
    assert_kept(released, set(current))


@pytest.mark.parametrize(
    ("run", "state", "steps", "size", "verdict"),
    [
        ("complete", "completed", 30, 1, {"kind": "healthy"}),
        ("killed", "killed", 24, 1, {"kind": "killed", "step": 24, "checkpoint_step": 20}),
        ("diverged", "completed", 30, 1, {"kind": "diverged", "step": 25, "checkpoint_step": 20}),
        ("ranks", "completed", 30, 3, {"kind": "healthy"}),
    ],
)
def test_a_released_record_opens_whole(release, run, state, steps, size, verdict):
    """The right values are those of `training.py`."""
    found = report_of(release / "records" / run)
    assert [found[key] for key in ("name", "state", "step", "ranks", "missing")] == [run, state, steps, size, []]
    assert verdict.items() <= found["verdict"].items()
    assert (found["samples"], found["parameters"]) == (4 * steps * size, 8 + 1)
    assert found["flops"] == found["samples"] * 2 * 8 * 2  # forward, and the weight's gradient
    assert found["cost"] == pytest.approx(found["device_seconds"] * 2 / 3600)


def test_a_released_records_relative_checkpoint_is_found_beside_its_folder_if_it_is_there(tmp_path):
    """Only the first release kept paths as the script gave them."""
    run = shutil.copytree(
        RELEASES[0].with_name("b4991d0") / "records" / "diverged", tmp_path / ".otel-train" / "diverged"
    )
    assert report_of(run)["verdict"]["checkpoint"] is None
    (tmp_path / "epoch-2.pt").write_bytes(bytes(10_000))
    assert report_of(run)["verdict"]["checkpoint"] == str(tmp_path / "epoch-2.pt")


def test_released_records_are_listed_drawn_and_replayed(release, receiver, monkeypatch, tmp_path):
    records = release / "records"
    listed = json.loads(command("list", records, "--json")[0])
    assert [run["name"] for run in listed] == ["complete", "killed", "diverged", "ranks"]
    command("report", records / "ranks", "--html", tmp_path / "page.html")
    assert "Healthy" in (tmp_path / "page.html").read_text(encoding="utf-8")
    for name, value in receiver.variables.items():
        monkeypatch.setenv(name, value)
    command("replay", records / "complete")
    kinds = "run", "epoch", "step", "evaluation", "checkpoint"
    assert [len(receiver.telemetry.spans(f"training.{kind}")) for kind in kinds] == [1, 3, 30, 3, 3]
