"""What was run, and for how long it is to go on, from scripts that nobody has edited."""

import json
import signal
import subprocess

import pytest
import torch
from support.fake_record import command, report_of
from support.frameworks import needs
from support.loops import LOOPS, script

QUIET = {f"OTEL_{kind}_EXPORTER": "none" for kind in ("TRACES", "METRICS", "LOGS")}
STEPS = """
model, optimizer = made()
for _ in range(12):
    loss_of(model, X).backward()
    update(optimizer)
"""
EPOCHS = """
def main(args, epochs):
    model, optimizer = made()
    {more}
    for _ in range(epochs):
        for x in loader:
            loss_of(model, x).backward()
            update(optimizer)
main(parsed({options}), {epochs})
"""


@pytest.fixture
def trained(run_script, tmp_path):
    def run(loop, *arguments, **variables):
        outcome = run_script(script(loop), *arguments, **QUIET | variables)
        return outcome, report_of(tmp_path)

    return run


@pytest.mark.parametrize("name", LOOPS)
def test_the_plan_comes_from_the_options_and_is_known_by_a_fifth_of_the_run(trained, run_script, tmp_path, name):
    option, loop = LOOPS[name]
    outcome, found = trained(loop)
    assert (found["planned_steps"], found["step"], found["withdrawn"]) == (outcome.said, outcome.said, {})
    assert f"planned steps from the script's {option}" in outcome.stderr
    assert (found["sources"]["planned_steps"], found["estimates"]) == (f"option:{option}", ["planned_steps"])
    assert "hyperparameters are kept" not in outcome.stderr
    stop = f"if len(taken) == {outcome.said // 5}: raise KeyboardInterrupt"
    cut = script(loop).replace("def update(optimizer):", f"def update(optimizer):\n    {stop}")
    run_script(cut, code=-signal.SIGINT, **QUIET)
    early = report_of(tmp_path)
    assert (early["state"], early["planned_steps"]) == ("interrupted", pytest.approx(outcome.said, abs=1))


@pytest.mark.parametrize(
    ("options", "epochs", "more", "planned", "withdrawn"),
    [
        ("epochs=2, max_steps=70", 2, "", 100, None),  # the loop reads only the first
        ("epochs=2, max_steps=-1, num_steps=(1000, 'steps of diffusion')", 2, "", 100, None),
        ("epochs=2, resume='last.pt'", 1, "", None, None),
        ("epochs=2, cooldown_epochs=1", 3, "", None, None),
        ("epochs=5", 2, "", None, "the run completed before them"),
        ("epochs=2", 2, "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)", 100, None),
    ],
)
def test_options_that_leave_a_doubt_give_no_plan(trained, options, epochs, more, planned, withdrawn):
    _, found = trained(EPOCHS.format(options=options, epochs=epochs, more=more))
    assert (found["planned_steps"], found["withdrawn"].get("planned_steps")) == (planned, withdrawn)


def test_a_global_switch_to_resume_leaves_a_doubt_too(trained):
    loop = "max_steps = 12" + STEPS.replace("range(12)", "range(max_steps)")
    assert [trained(f"resume = {each}\n{loop}")[1]["planned_steps"] for each in (False, True)] == [12, None]


def test_a_counter_is_no_plan_and_a_plan_that_the_run_passes_is_withdrawn(trained):
    _, found = trained("total_steps = 40" + STEPS + "    total_steps += 1")
    assert (found["planned_steps"], found["withdrawn"]) == (None, {})
    look = "has_a_plan = lambda: 'planned_steps' in ''.join(each.read_text() for each in records.glob('*/*.jsonl'))"
    start = f"import pathlib; records = pathlib.Path('.otel-train'); {look}\nmax_steps = 4"
    _, found = trained(
        start
        + STEPS.replace("range(12)", "range(3 * max_steps)")
        + "    while len(taken) == 2 and not has_a_plan(): time.sleep(0.05)"
    )
    assert (found["planned_steps"], found["withdrawn"]) == (None, {"planned_steps": "the run went past them"})


PARSES = """
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float), parser.add_argument("--hub-token"), parser.add_argument("--note")
parser.add_argument("--password", dest="word"), parser.add_argument("--layers", type=int, nargs="+")
parser.add_argument("--output", type=argparse.FileType("w")), parser.add_argument("rest", nargs=argparse.REMAINDER)
parser.parse_args().output.write("closed with its last reference")
assert open("log.txt").read()
"""
GIVEN = (
    "--lr=3e-4",
    "--hub-token=hush",
    "--password=hush",
    "--layers",
    "2",
    "4",
    "--output=log.txt",
    "--note=a hush",
    "hush",
)


def test_options_commit_and_versions_are_noted_and_secrets_are_not(trained, program, receiver, tmp_path):
    def git(*arguments):
        who = "-c", "user.name=test", "-c", "user.email=test@example.org"
        return subprocess.check_output([program("git"), *who, *arguments], cwd=tmp_path, text=True).strip()

    (tmp_path / "train.py").write_text(script(PARSES + STEPS))
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Train")
    exporting = {**receiver.variables, "OTEL_TRACES_EXPORTER": "otlp", "WORK": "0.1"}
    _, found = trained(PARSES + STEPS, *GIVEN, **exporting)
    own = {name: value for name, value in found["hyperparameters"].items() if not name.startswith("optimizer.")}
    assert own == {"lr": 3e-4, "layers": "[2, 4]"} | dict.fromkeys(["hub_token", "note", "word", "rest"], "[withheld]")
    assert "hush" not in next(tmp_path.glob(".otel-train/*/*.jsonl")).read_text()
    code = found["code"]
    assert (code["commit"], code["dirty"], code["versions"]["torch"]) == (
        git("rev-parse", "HEAD"),
        False,
        torch.__version__,
    )
    (span,) = receiver.telemetry.spans("training.run")
    assert [span.attributes[name] for name in ("training.hyperparameter.lr", "vcs.ref.head.revision")] == [
        3e-4,
        code["commit"],
    ]

    assert trained(STEPS, WORK="0.1")[1]["code"]["dirty"] is True
    _, found = trained("max_steps = 12" + PARSES + STEPS, *GIVEN, OTEL_TRAIN_CAPTURE_CONFIG="off")
    assert (found["code"], found["planned_steps"], "lr" in found["hyperparameters"]) == (None, None, False)


def test_a_bad_option_gives_the_same_message_and_exit_code(run_script):
    source = "import argparse; argparse.ArgumentParser().parse_args()"
    assert run_script(source, "--x", code=2, **QUIET) == run_script(source, "--x", code=2, instrumented=False)


def test_a_spawned_rank_has_the_options_that_it_was_given(trained):
    loop = f"""
def work(rank, args):
    exec({STEPS!r})
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (parsed(width=7),))
"""
    assert trained(loop)[1]["hyperparameters"]["width"] == 7


def test_each_job_of_a_hydra_sweep_has_its_own_configuration(run_script, tmp_path):
    needs("hydra")
    (tmp_path / "config.yaml").write_text("model: {width: 1}\ntrain: {max_steps: 12}\nhome: ${oc.env:HOME}\n")
    loop = f"""
import hydra
@hydra.main(".", "config", version_base=None)
def main(cfg):
    exec({STEPS.replace("12", "cfg.train.max_steps")!r})
main()
"""
    run_script(script(loop), "--multirun", "model.width=2,3", **QUIET)
    runs = json.loads(command("list", "--json", "--dir", tmp_path)[0])
    assert [(run["hyperparameters"], run["planned_steps"]) for run in runs] == [
        ({"model.width": n}, 12) for n in (2, 3)
    ]
    own = {name: value for name, value in report_of(tmp_path)["hyperparameters"].items() if "optimizer" not in name}
    assert own == {"model.width": 3, "train.max_steps": 12, "home": "[withheld]"}


def test_a_study_of_500_trials_keeps_them_all_and_agrees_on_the_winner(run_script, tmp_path):
    needs("optuna")
    loop = """
import json, optuna, otel_train
def objective(trial):
    model = nn.Linear(4, trial.suggest_int("width", 1, 9))
    optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("lr", 1e-4, 0.1, log=True))
    for _ in range(3):
        loss_of(model, X).backward()
        update(optimizer)
    with torch.no_grad():
        otel_train.log(val_loss=(loss := loss_of(model.eval(), X).item()))
    return loss
study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
study.optimize(objective, 500)
open("best.json", "w").write(json.dumps([study.best_params, study.best_value]))
"""
    loop += STEPS
    run_script(script(loop), **QUIET)
    *runs, afterwards = json.loads(command("list", "--json", "--metric", "val_loss", "--dir", tmp_path)[0])
    parameters, value = json.loads((tmp_path / "best.json").read_text())
    assert [(run["steps"], run["state"]) for run in runs] == [(3, "completed")] * 500
    own = [{name: run["hyperparameters"][name] for name in parameters} for run in (runs[0], afterwards)]
    assert (own, runs[0]["best"]) == ([parameters, dict.fromkeys(parameters)], pytest.approx(value))


def test_curves_have_each_steps_own_loss_rate_and_norm(trained, tmp_path):
    loop = """
import json, otel_train
model, optimizer = made()
schedule, seen = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), []
for epoch in range(3):
    model.train()
    for x in loader:
        (loss := loss_of(model, x)).backward()
        norm, rate = nn.utils.clip_grad_norm_(model.parameters(), 1.0), schedule.get_last_lr()[0]
        update(optimizer), schedule.step()
        values = dict(loss=loss.item(), gradient_norm=norm.item(), learning_rate=rate)
        seen += [[len(taken), *each] for each in values.items()]
    value = sum(loss_of(model.eval(), x).item() for x in DataLoader(X, batch_size=4)) + abs(epoch - 1) * 9
    otel_train.log(val_loss=value), seen.append([len(taken), "val_loss", value])
    torch.save(model.state_dict(), f"epoch-{epoch}.pt")
json.dump(seen, open("seen.json", "w"))
"""
    _, found = trained(loop)
    rows = map(json.loads, command("export", "--jsonl", tmp_path)[0].splitlines())
    seen = {(step, name): value for step, name, value in json.loads((tmp_path / "seen.json").read_text())}
    assert {(row["step"], row["name"]): row["value"] for row in rows} == pytest.approx(seen, rel=1e-7)
    assert (found["best_checkpoint"]["path"], found["best_checkpoint"]["step"]) == (str(tmp_path / "epoch-1.pt"), 100)
    for key, field in ("epochs", "steps"), ("evaluations", "step"), ("checkpoints", "step"):
        assert [each[field] for each in found[key]] == ([50] * 3 if key == "epochs" else [50, 100, 150])


STOPS = """
import dataclasses
def train(total):
    model, optimizer = made()
    for step in range(total):
        loss_of(model, X).backward()
        update(optimizer)
        if step == 9:
            raise KeyboardInterrupt
"""
SECTIONS = "class Node: pass\nconfig = Node()\nconfig.trainer = Node()\nconfig.trainer.max_steps = 70\n"
CLASS = "@dataclasses.dataclass\nclass Args:\n    max_steps: int = 100\n"


@pytest.mark.parametrize(
    ("start", "planned"),
    [
        ("num_steps = 1000\ntrain(50000)", None),
        ("num_steps = 1000\nmax_steps = 50000\ntrain(max_steps)", 50000),
        ("max_steps = 50000\nlimit = min(max_steps, 10**9)\ntrain(limit)", 50000),
        ("args = parsed(num_steps=1000)\ntrain(50000)", None),
        (SECTIONS + "train(config.trainer.max_steps)", 70),
        (CLASS + "train(Args(max_steps=5000).max_steps)", None),
        (CLASS + "def main(given): train(given.max_steps)\nmain(Args(5000))", 5000),
    ],
)
def test_a_number_is_the_plan_only_if_the_loop_counts_towards_it(run_script, tmp_path, start, planned):
    run_script(script(STOPS + start), code=-signal.SIGINT, **QUIET)
    assert report_of(tmp_path)["planned_steps"] == planned


@pytest.mark.parametrize(
    ("loops", "inside", "planned"),
    [
        ("for step in range(50000)", "if random.randrange(9) < num_steps: pass", None),
        ("for step in range(50000)", "if step >= num_steps: print(); break", 100),
        ("for step in range(50000)", "done = step >= num_steps", 100),
        ("for episode in range(9):\n  for step in range(num_steps)", "pass", None),
        ("for seed in range(9):\n  model, optimizer = made()\n  for step in range(num_steps)", "pass", 100),
    ],
)
def test_only_the_outermost_loop_or_a_way_out_of_it_counts_towards_a_number(
    run_script, tmp_path, loops, inside, planned
):
    body = [inside, "loss_of(model, X).backward()", "update(optimizer)", "if step == 9: raise KeyboardInterrupt"]
    source = "\n    ".join([f"import random\nnum_steps = 100\nmodel, optimizer = made()\n{loops}:", *body])
    run_script(script(source), code=-signal.SIGINT, **QUIET)
    assert report_of(tmp_path)["planned_steps"] == planned


SETTINGS = """
import dataclasses
@dataclasses.dataclass
class Optimizer:
    beta: float = 0.5
@dataclasses.dataclass
class Config:
    max_steps: int = 1
    hub_token: str = "hush"
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
def train(max_steps, **_):
    model, optimizer = made()
    for _ in range(max_steps):
        loss_of(model, X).backward()
        update(optimizer)
"""
FUNCTION = (
    'def main(max_steps: int = 1, hub_token: str = "hush", optimizer: Optimizer = Optimizer()): train(max_steps)\n'
)
PARSERS = {
    "tyro": "import tyro\n" + FUNCTION + "tyro.cli(main)",
    "tyro dataclass": "import tyro\ntrain(**vars(tyro.cli(Config)))",
    "jsonargparse": "import jsonargparse\n" + FUNCTION + "jsonargparse.auto_cli(main)",
    "click": """import click
@click.command()
@click.option("--max_steps", default=1)
@click.option("--word", "hub_token", default="hush", hide_input=True)
def main(max_steps, hub_token): train(max_steps)
main()""",
    "absl": """from absl import app, flags
STEPS = flags.DEFINE_integer("max_steps", 1, "")
flags.DEFINE_string("hub_token", "hush", "")
app.run(lambda _: train(flags.FLAGS.max_steps))""",
    "dataclasses": "def main(config): train(config.max_steps)\nmain(Config(12))",
}


@pytest.mark.parametrize("name", PARSERS)
def test_other_parsers_give_the_options_and_the_plan_and_no_secret(trained, tmp_path, name):
    needs(name.split()[0])
    _, found = trained(SETTINGS + PARSERS[name], "--max_steps=12")
    shown = {name: value for name, value in found["hyperparameters"].items() if not name.startswith("optimizer.0.")}
    nested = {} if name in ("click", "absl") else {"optimizer.beta": 0.5}
    assert (shown, found["planned_steps"]) == ({"max_steps": 12, "hub_token": "[withheld]", **nested}, 12)
    assert not any("hush" in each.read_text() for each in tmp_path.glob(".otel-train/*/*.jsonl"))


def test_a_modules_constants_are_options_and_its_counters_and_results_are_not(trained):
    constants = "width, done, password = 16, 0, 123456\nrate = float(os.getenv('RATE', 3e-4))\nhalf = width // 2\n"
    _, found = trained("import os\n" + constants + "began = time.time()" + STEPS + "    done += 1")
    shown = {name: value for name, value in found["hyperparameters"].items() if not name.startswith("optimizer.0.")}
    assert shown == {"width": 16, "rate": 3e-4, "half": 8, "password": "[withheld]"}


def test_a_parser_with_hundreds_of_options_gives_those_that_are_not_at_their_defaults(trained):
    many = "for n in range(600): parser.add_argument(f'--size{n}', type=int, default=1)"
    _, found = trained(f"parser = argparse.ArgumentParser()\n{many}\nparser.parse_args()" + STEPS, "--size300=7")
    assert {name: value for name, value in found["hyperparameters"].items() if "size" in name} == {"size300": 7}
