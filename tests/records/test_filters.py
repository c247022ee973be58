"""`--where` as people type it, and options that are withheld."""

import json
import unicodedata

import pytest
from support.fake_record import command

from otel_train._internal.core.facts import Script
from otel_train._internal.hooks.hyperparameters import flatten
from otel_train._internal.sinks.record import fingerprints

NAMES = "seed", "amp", "lr", "wd", "layers", "targets", "batch", "tâche", "notes", "db_password"
RUNS = {
    "a": (1, True, 0.001, "1e-4", [64, 64], "q_proj,v_proj", 1024, "été", "a first try", "Madeup1"),
    "b": (1, False, 0.5, "1e-2", [32], "k_proj", 2048, "hiver", "a second try", "Madeup1"),
    "c": (2, True, 0.01, 0.0001, [64, 32], ["q_proj", "v_proj"], 512, "hiver", "a first try", "Madeup1"),
}


@pytest.fixture
def record(rank):
    def write(name, at, **options):
        fake = rank(id=name, name="é" * (name == "a") or name, at=100 * at)
        fake.run.script = Script(flatten(options))
        return fake.train(3).end()

    return write


@pytest.fixture(autouse=True)
def runs(record):
    for at, (name, values) in enumerate(RUNS.items()):
        record(name, at, **dict(zip(NAMES, values, strict=True)))


def listed(*arguments):
    return "".join(run["id"] for run in json.loads(command("list", "--json", *arguments)[0]))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        *((f"seed=1{between}amp=true", "a") for between in (",", ", ", " ", " and ", ";", " && ")),
        ("seed=1,2,lr<0.1", "ac"),
        ("lr>0.005,amp!=false", "c"),
        *((f"layers!={typed}", "bc") for typed in ("[64,64]", "[64, 64]", "(64,64)", "64,64")),
        ("layers=[32],[64,32]", "bc"),
        ("targets!=q_proj,v_proj", "b"),
        ("targets=k_proj,o_proj", "b"),
        ("wd!=0.0001", "b"),
        ("wd<1e-3", "ac"),
        ("batch=1,024", "a"),
        ("batch>1,000", "ab"),
        ("batch=512,1024", "ac"),
        (unicodedata.normalize("NFD", "tâche=été"), "a"),
    ],
)
def test_the_runs_meant_are_kept(condition, expected):
    assert listed("--where", condition) == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("lr!=0,001", "write 0.001 for one number, or '0, 001' for two"),
        ("lr!=0,5", "write 0.5 for one number"),
        ("lr<0,5", "write 0.5 for one number"),
        ("seed=1,ampp=true", "there is no hyperparameter 'ampp'"),
        ("notes!=x", "notes is withheld in some runs"),
    ],
)
def test_a_doubt_is_named(condition, message):
    assert message in command("list", "--where", condition, code=2)[1]


def test_a_list_that_may_be_alternatives_is_a_doubt_with_a_way_to_say_each(record):
    record("d", 5, targets="q_proj")
    assert "may mean that one list" in command("list", "--where", "targets=q_proj,v_proj", code=2)[1]
    assert [listed("--where", f"targets={typed}") for typed in ("[q_proj,v_proj]", "q_proj,v_proj,")] == ["ac", "d"]


def test_a_condition_that_leaves_out_nothing_says_so():
    assert "lr!=0.002 leaves out no run; the values are: 0.001, 0.5" in command("list", "--where", "lr!=0.002")[1]


def test_a_run_is_found_by_a_name_with_decomposed_accents():
    assert listed(unicodedata.normalize("NFD", "é")) == "a"


@pytest.mark.parametrize("arguments", [["list"], ["compare", "a", "b", "c"]])
def test_runs_that_differ_in_a_withheld_option_are_said_to(arguments):
    out, said = command(*arguments, "--json")
    shown = [run["hyperparameters"] for run in json.loads(out)]
    assert [each["notes"] for each in shown] == ["[withheld] #1", "[withheld] #2", "[withheld] #1"]
    assert "differ in notes, which is withheld; if it is not a secret, train with OTEL_TRAIN_ALLOW=notes" in said
    assert "db_password" not in out + said


def test_under_another_key_nothing_can_be_compared_or_guessed(record, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))
    monkeypatch.setattr(fingerprints, "_key", fingerprints._key.__wrapped__)
    theirs = record("d", 5, db_password="Madeup1").path.read_text()
    assert "the runs may differ in db_password" in command("list")[1]
    ours = fingerprints.fingerprints(flatten({"db_password": "Madeup1"}))["db_password"]
    assert (ours in theirs, ours[-12:] in (tmp_path / ".otel-train/a/rank-0.jsonl").read_text()) == (True, False)
    assert (tmp_path / "another home/otel-train/key").stat().st_mode & 0o077 == 0
