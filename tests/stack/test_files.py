"""What can be checked with no Grafana and no Docker."""

import json
import re
import subprocess
import sys

import pytest
import yaml
from stack import DEPLOY, built
from support.frameworks import needs

BOARDS = sorted((DEPLOY / "grafana" / "dashboards").glob("*.json"))


def test_the_dashboards_are_current(tmp_path):
    needs("grafana_foundation_sdk")
    subprocess.run([sys.executable, DEPLOY / "grafana" / "generate.py", tmp_path], check=True)
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == [file.read_text() for file in BOARDS]


@pytest.mark.parametrize("file", BOARDS, ids=lambda file: file.stem)
def test_a_dashboard_fits_grafanas_schema_and_its_panels_are_described(file, program, tmp_path):
    needs("grafana_foundation_sdk")
    program("go")
    board, check = json.loads(text := file.read_text()), built("check-dashboards")
    subprocess.run([check, file], check=True)
    (tmp_path / "wrong.json").write_text(text.replace('"gridPos"', '"position"', 1))
    assert subprocess.run([check, tmp_path / "wrong.json"]).returncode == 1
    declared = {variable["name"] for variable in board["templating"]["list"]}
    assert {name for name in re.findall(r"\$\{?(\w+)", text) if not name.startswith("__")} <= declared
    cells = []
    for panel in (each for each in board["panels"] if each["type"] != "row"):
        assert panel["description"]
        assert (panel["datasource"]["uid"], '"unit"' in json.dumps(panel["fieldConfig"])) == ("${datasource}", True)
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += [(column, row) for column in range(x, x + width) for row in range(y, y + height)]
    assert (len(set(cells)), max(cells)[0]) == (len(cells), 23)


def test_the_compose_file_fits_its_schema_and_is_pinned_and_private():
    needs("check_jsonschema")
    file = DEPLOY / "compose.yaml"
    subprocess.run(
        [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", file], check=True
    )
    services = yaml.safe_load(file.read_text())["services"]
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        assert all((DEPLOY / volume.split(":")[0]).exists() for volume in service["volumes"] if volume.startswith("."))
    version = services["collector"]["image"].split(":")[1]
    assert f"/otelcol v{version}\n" in (DEPLOY / "local" / "collector" / "go.mod").read_text().replace(
        " // indirect", ""
    )


def test_prometheus_accepts_its_configuration(program):
    subprocess.run([program("promtool"), "check", "config", DEPLOY / "prometheus" / "prometheus.yml"], check=True)
