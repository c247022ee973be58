"""The dashboards as Grafana's own libraries show them."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from stack import CACHE, DEPLOY
from support.frameworks import needs

pytestmark = pytest.mark.any_release

SOURCES = Path(__file__).with_name("grafana")
FIGURES = {  # by unit: a value, and how it must read
    "dtdurations": (1.9 * 3600, "1 hour, 54 minutes"),
    "percentunit": (0.316, "31.6%"),
    "locale": (12_345, "12,345"),
    "short": (1234.5, "1.23 K"),
    "bytes": (5 * 2**30, "5 GiB"),
    "hertz": (1.98e9, "1.98 GHz"),
    "watt": (71.5, "71.5 W"),
    "celsius": (64, "64 °C"),
    "s": (0.25, "250 ms"),
    "sci": (3e-4, "3e-4"),
}


def libraries(npm):
    folder = CACHE / f"grafana-{hashlib.sha256((SOURCES / 'package-lock.json').read_bytes()).hexdigest()[:12]}"
    if not (folder / "ready").exists():
        shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
        subprocess.run([npm, "ci", "--legacy-peer-deps", "--ignore-scripts", "--no-audit"], cwd=folder, check=True)
        (folder / "ready").touch()
    return folder / "node_modules"


def test_units_variables_and_links_come_out_as_meant(program, tmp_path):
    needs("grafana_foundation_sdk")
    request = {
        "boards": {file.stem: json.loads(file.read_text()) for file in (DEPLOY / "grafana" / "dashboards").iterdir()},
        "samples": {unit: value for unit, (value, _) in FIGURES.items()},
        "labels": {"training_run_name": ["a b&c"], "training_run_id": ["x/1"], "job": ["research/trainer"]},
        "row": {"Name": "a b&c", "Id": "x/1"},
    }
    output = subprocess.check_output(
        [program("node"), SOURCES / "run.js", tmp_path / "bundle.js"],
        input=json.dumps(request).encode(),
        env={**os.environ, "NODE_PATH": str(libraries(program("npm"))), "LC_ALL": "en_US.UTF-8"},
    )
    shown = json.loads(output.splitlines()[-1])
    figures = {tuple(each) for board in shown.values() for each in board["figures"].values()}
    assert figures == {(unit, text) for unit, (_, text) in FIGURES.items()}

    def passed_on(board, link):
        return {name: value for name, (value,) in parse_qs(urlsplit(shown[board]["links"][link]).query).items()}

    run = {"var-name": "a b&c", "var-run": "x/1", "var-datasource": "prometheus"}
    for board, link in ("fleet", "Open the run"), ("run", "Ranks"), ("ranks", "Run"):
        assert run.items() <= passed_on(board, link).items()
    assert passed_on("fleet", "Run") == passed_on("run", "Fleet") == {"var-datasource": "prometheus"}
    traces = passed_on("run", "Traces")
    assert (traces["service"], json.loads(traces["tags"])) == ("trainer", {"training.run.id": "x/1"})
    assert int(traces["end"]) - int(traces["start"]) == 6 * 3600 * 10**6
    pages = {f"/d/{board['uid']}" for board in request["boards"].values()}
    assert {urlsplit(url).path for each in shown.values() for url in each["links"].values()} == {*pages, "/search"}
    queries = [query.replace("$__range", "") for each in shown.values() for query in each["queries"]]
    assert [query for query in queries if "$" in query] == []
    assert all('training_run_name=~".*"' in query for query in shown["fleet"]["queries"])
