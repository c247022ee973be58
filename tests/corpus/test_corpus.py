"""Trainers that others wrote, each held to a count of its own and to the weights of a plain run."""

import json
import re
from pathlib import Path

import pytest
from support.fake_record import command
from support.launchers import TORCHRUN

pytestmark = pytest.mark.corpus

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "corpus.md"
# Each row of the page's table begins with the program, as `file:function`. Its last cells are the figures.
ROWS = re.findall(r"^\| `(\w+):(\w+)` \|[^|]*\|(.*)\|$", PAGE.read_text(), re.MULTILINE)
FIGURES = (
    "steps", "step", "planned_steps", "samples", "tokens", "generated_tokens", "flops", "parameters", "loss",
    "evaluations", "saves", "verdict",
)  # fmt: skip
TOLERANCES = {"flops": {"rel": 0.01}, "loss": {"rel": 2e-3, "abs": 1e-4}}  # a trainer may round its loss
QUICK = "trl:grpo", "stable_baselines3:ppo", "deepspeed:zero_3", "torchtitan:on_2"
OFFLINE = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
OF_ANY_TINY_MODEL = "cpu_starved", "gc_bound", "input_bound", "checkpoint_bound", "slowed_down"
WITH_A_FORMULA = "torchtitan", "olmo_core"


def cell(figure, reported, counted):
    if figure not in counted:
        return "-" if reported is None or figure == "loss" else f"{reported}, though there are none"
    if reported is None or (figure == "saves" and counted[figure] > reported == 0):  # the report says "none was seen"
        return "absent"
    right = reported == pytest.approx(counted[figure], **TOLERANCES.get(figure, {"abs": 0}))
    return "right" if right else f"{reported}, not {counted[figure]}"


@pytest.mark.parametrize(
    ("file", "name", "cells"),
    [pytest.param(*row, id=(key := ":".join(row[:2])), marks=[pytest.mark.quick] * (key in QUICK)) for row in ROWS],
)
def test_each_figure_is_as_the_page_says(run_script, receiver, tmp_path, file, name, cells):
    script, ranks = HERE / "programs" / f"with_{file}.py", 2 if file == "deepspeed" else name.partition("on_")[2]
    options = OFFLINE | {"launcher": (*TORCHRUN, f"--nproc-per-node={ranks}") if str(ranks).isdigit() else ()}
    for counts in (["--count"], []) if "resumed" in name else ():
        run_script(script, name, "--first", *counts, instrumented=False, **options)
    counted = said(run_script(script, name, "--count", instrumented=False, **options))
    counted = {"step": counted["steps"], "verdict": "healthy"} | counted
    counted = {"planned_steps": counted["step"]} | counted
    ours = run_script(script, name, **options, **receiver.variables, OTEL_TRAIN_EXIT_TIMEOUT="60")
    print(ours.stderr)
    assert said(ours)["weights"] == counted["weights"]
    report, seen = json.loads(command("report", "--dir", str(tmp_path), "--json")[0]), receiver.telemetry
    seen = seen.where("training.rank", 0)
    report["evaluations"] = len(seen.spans("training.evaluation"))
    report["saves"] = len(seen.where("training.checkpoint.operation", "save").spans("training.checkpoint"))
    kinds = [each["kind"] for each in (report["verdict"], *report["findings"]) if each["kind"] not in OF_ANY_TINY_MODEL]
    report["verdict"] = kinds[0] if kinds else "healthy"
    listed = dict(zip(FIGURES, map(str.strip, cells.split("|")), strict=True))
    assert {figure: cell(figure, report[figure], counted) for figure in FIGURES} == listed
    assert (len(seen.runs()), "flops" in report["estimates"]) == (1, file in WITH_A_FORMULA)


def said(outcome):
    """A library may print after the program has."""
    return json.loads(next(line for line in outcome.stdout.splitlines() if line.startswith('{"weights"')))


@pytest.mark.quick
def test_the_page_has_fifteen_programs_and_a_value_in_nine_cells_of_ten():
    cells = [each.strip() for *_, row in ROWS for each in row.split("|")]
    assert len(ROWS) >= 15
    assert set(cells) <= {"right", "absent", "-"}
    assert cells.count("right") >= 9 * cells.count("absent")


def test_what_swanlab_is_given_is_reported(run_script, receiver, tmp_path):
    script = "import otel_train, swanlab\notel_train.traced_step(float)(2)\nswanlab.init(mode='disabled')"
    run_script(script + "\nswanlab.log({'score': 2})", HOME=str(tmp_path), **receiver.variables)
    assert receiver.telemetry.scalars == {"score": 2}
