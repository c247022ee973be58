"""What may be a secret reaches neither a collector, nor the record, nor a report."""

import argparse
import base64
import dataclasses
import enum
import os
import random
import string
import uuid
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fake_record import command, report_of

import otel_train
from otel_train._internal.hooks.hyperparameters import flatten
from otel_train._internal.util import redaction
from otel_train._internal.util.redaction import WITHHELD, redacted, redacted_path

# Put together here, so that a scanner for secrets passes over this file.
HUB = "hf" + "_QzRkPwLmXvBnTyHsJdGcFaUeOiKrNbVxZq"
CLOUD = "AKIA" + "Q7RZK4WPLM2XVB9N"
HEX = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b"
HOOK = "T024BE7LD/B0G5QJ8KZ/x7Kq2mVb9RtLp4WzNc8YhD3f"
PLANTED = {  # a value, and the part of it that must not get out
    "hub": (HUB, HUB),
    "account": (CLOUD, CLOUD),
    "wandb": (HEX, HEX),
    "notify": (f"https://hooks.example.com/services/{HOOK}", HOOK[-24:]),
    "database": ("postgresql://ada:Tr0ub4dor@db/runs", "Tr0ub4dor"),
    "mirror": ("https://ada:pa/ss@w0rd@mirror/simple", "w0rd"),
    "broker": ("ada:swordfish@broker:5672", "swordfish"),
    "data": ("https://bucket.example.com/train.tar?X-Amz-Signature=0a1b2c&sig=marmalade", "marmalade"),
    "odbc": ("Server=db;Uid=ada;Pwd=kumquat;", "kumquat"),
    "header": ("Bearer quince", "quince"),
    "notes": ("log in as ada with gooseberry", "gooseberry"),
    "launch": (["python", "upload.py", "--to", "tamarind"], "tamarind"),
    "extra_args": (["-p", "persimmon"], "persimmon"),
    "pairs": (["Authorization", "damson"], "damson"),
    "hub_token": ("medlar", "medlar"),
    "dbPassword": ("loquat", "loquat"),
    "pin": (73912846, "73912846"),
    "credentials": ({"user": "ada", "value": "rambutan"}, "rambutan"),
    "env": ({"MY_SERVICE": "salak"}, "salak"),
    "cache": (Path("/scratch") / HUB / "weights", HUB),
    "pem": ("-----BEGIN PRIVATE KEY-----\njujube\n", "jujube"),
    HUB: (1, HUB),
}
HARMLESS = {
    "max_tokens": 512,
    "tokenizer": "gpt2",
    "tokenizer_name": "meta-llama/Llama-3.1-8B-Instruct",
    "pad_token_id": 0,
    "key_dim": 64,
    "num_key_value_heads": 8,
    "use_amp": True,
    "lr": 3e-4,
    "optimizer": "AdamW",
    "schedule": "cosine_with_restarts",
    "scheduler": "CosineAnnealingWarmRestarts",
    "model": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
    "task": "BreakoutNoFrameskip-v4",
    "device": "cuda:0",
    "author": "ada",
    "output": "/scratch/ada/runs/2026-03-01_12-30-45/lr=0.001",
    "corpus": "s3://corpora/fineweb-edu/sample-10BT/000_00000.parquet",
}


def test_no_planted_secret_reaches_a_collector_the_record_the_json_or_the_page(finish, capsys, tmp_path):
    otel_train.init(dir=tmp_path, hyperparameters=HARMLESS | {name: value for name, (value, _) in PLANTED.items()})
    otel_train.traced_step(lambda: 1.0)()
    with otel_train.checkpoint(f"s3://ada:feijoa@bucket/{HEX}/model.pt?sig=lychee"):
        pass

    @otel_train.traced_step
    def fail():
        raise RuntimeError(f"CUDA out of memory. Tried to load https://ada:durian@host/w with token={HUB}")

    with pytest.raises(RuntimeError):
        fail()
    seen = finish()
    command("report", tmp_path, "--html", tmp_path / "page.html")
    everywhere = {
        "exported": repr([seen.all_spans, seen.all_points, seen.events]),
        "record": next(tmp_path.glob("*/rank-0.jsonl")).read_text(),
        "json": command("report", tmp_path, "--json")[0],
        "page": (tmp_path / "page.html").read_text(encoding="utf-8"),
        "stderr": capsys.readouterr().err,
    }
    secrets = [secret for _, secret in PLANTED.values()] + ["feijoa", "lychee", "durian"]
    assert [(place, each) for place, text in everywhere.items() for each in secrets if each in text] == []
    assert "Tried to load https://host/w" in seen.named("out_of_memory")[0].body + everywhere["exported"]
    shown = report_of(tmp_path)["hyperparameters"]
    assert HARMLESS.items() <= shown.items()
    assert [shown[name] for name in ("hub", "launch", "database")] == [WITHHELD, WITHHELD, "postgresql://db/runs"]


def test_a_stalled_threads_stack_has_no_secret(finish, shared_receiver):
    code = compile("receiver.wait_for(lambda seen: seen.named('stall'))", f"/srv/{HUB}/train.py", "exec")
    otel_train.init(stall_timeout=0.5, first_step_timeout=0.5)
    for number in otel_train.step_iterator(range(3)):
        if number == 2:
            exec(code, {"receiver": shared_receiver})
    seen = finish()
    assert "/train.py" in repr(seen.named("stall"))
    assert HUB not in repr(seen.events)


def test_a_password_of_the_environment_is_withheld_though_it_looks_like_a_word(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "pomelo")
    assert flatten({"a": "pomelo", "b": "/mnt/pomelo/x"}) == {"a": WITHHELD, "b": f"/mnt/{WITHHELD}/x"}


@pytest.mark.parametrize("typed", ["notes,prompt.*", "[notes, 'prompt.*']", "notes prompt.*"])
def test_a_setting_allows_a_name(monkeypatch, typed):
    configuration = {"notes": "a second try", "prompt": {"system": "Be brief.", "eos_token": "</s>"}, "other": "a b"}
    assert set(flatten(configuration).values()) == {WITHHELD}
    monkeypatch.setenv("OTEL_TRAIN_ALLOW", typed)
    assert list(flatten(configuration).values()) == ["a second try", WITHHELD, "Be brief.", "</s>"]


def test_allowing_everything_lets_out_neither_the_environment_nor_a_command_line_nor_a_urls_password():
    configuration = {"copy": dict(os.environ), "run": ["python", "a.py"], "cmd": "a b", "url": "ftp://a:b@host/c"}
    assert list(flatten(configuration, allowed=["*"]).values()) == [*[WITHHELD] * 3, "ftp://host/c"]


def test_a_checkpoints_path_can_be_allowed(finish):
    otel_train.init(allow="training.checkpoint.path")
    otel_train.traced_step(int)()
    with otel_train.checkpoint(f"s3://ada:feijoa@bucket/{HEX}/model.pt"):
        pass
    assert finish().span("training.checkpoint")["training.checkpoint.path"] == f"s3://bucket/{HEX}/model.pt"


def test_paths_that_differ_only_in_a_withheld_part_still_differ():
    assert redacted(f"runs/{HEX}/a.pt") != redacted(f"runs/{HEX[::-1]}/a.pt")


def random_text(chance, alphabet, length):
    return "".join(chance.choices(alphabet, k=length))


@pytest.mark.parametrize(
    "token",
    [
        lambda chance: chance.randbytes(16).hex(),
        lambda chance: str(uuid.UUID(bytes=chance.randbytes(16))),
        lambda chance: random_text(chance, string.ascii_letters + string.digits, 24),
        lambda chance: random_text(chance, string.ascii_letters, 34),
        lambda chance: random_text(chance, string.ascii_uppercase + string.digits, 20),
        lambda chance: random_text(chance, string.ascii_lowercase + string.digits, 32),
        lambda chance: base64.urlsafe_b64encode(chance.randbytes(32)).decode(),
        lambda chance: base64.b64encode(chance.randbytes(30)).decode(),
    ],
    ids=["hex", "uuid", "alphanumeric", "letters", "capitals", "lower case", "URL-safe base64", "base64"],
)
def test_under_one_in_a_hundred_random_tokens_pass_for_a_word_or_a_part_of_a_path(token):
    chance = random.Random(0)
    tokens = [token(chance) for _ in range(500)]
    shown = [repr(flatten({"a": each, "b": f"https://host/{each}/c"}, allowed=())) for each in tokens]
    assert sum(each in text for each, text in zip(tokens, shown, strict=True)) < 5


@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.10 GiB",
        "try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation",
        '  File "/opt/venv/lib/python3.12/site-packages/torch/utils/data/_utils/fetch.py", line 52, in __getitems__',
        "lightning_logs/version_1234567/checkpoints/epoch=12-step=34000-val_loss=0.1234.ckpt",
        "outputs/Qwen2.5-Coder-32B-Instruct/checkpoint-1500/model-00001-of-00014.safetensors",
        "C:\\Users\\ada\\Documents\\ResNet50FineTuning\\best_model_20260301T123045.pth",
        "http://collector.monitoring.svc.cluster.local:4318/v1/traces",
    ],
)
def test_ordinary_errors_paths_and_stacks_are_left_whole(text):
    assert redacted(text) == text


@given(st.text() | st.text("ab:/@?=-. '\"7Z"))
def test_any_text_can_be_redacted_and_a_token_beside_it_never_survives(text):
    assert HUB not in redacted(f"{text} {HUB} {text}")


def test_each_kind_of_configuration_is_read():
    @dataclasses.dataclass(slots=True)
    class Options:
        betas: tuple = (0.9, 0.99)
        mode: enum.Enum = enum.Enum("Mode", "fast").fast

    configuration = argparse.Namespace(options=Options(), env={"name": "CartPole-v1"}, client=object(), unset=None)
    assert flatten(configuration) == {"options.betas": "[0.9, 0.99]", "options.mode": "fast", "env.name": "CartPole-v1"}


def test_omegaconf_is_read_with_nothing_resolved(monkeypatch):
    import omegaconf

    monkeypatch.setenv("SERVICE", "guava")
    configuration = omegaconf.OmegaConf.create(
        {"lr": 0.1, "a": "${oc.env:SERVICE}", "b": "???", "c": ["${oc.env:SERVICE}"]}
    )
    assert flatten(configuration) == {"lr": 0.1, "a": WITHHELD, "b": WITHHELD, "c": WITHHELD}


def test_a_configuration_that_holds_itself_is_read_once():
    configuration = {"lr": 0.1}
    configuration.update({f"self{number}": configuration for number in range(15)})
    assert flatten(configuration) == {"lr": 0.1}


@pytest.mark.parametrize("shape", ["flat", "nested", "shared"])
def test_a_huge_configuration_keeps_its_shallow_keys_with_one_warning(finish, capsys, shape):
    bulk = dict.fromkeys(range(1_000_000), 1)
    if shape == "shared":  # 50 ** 6 ways down
        for _ in range(6):
            bulk = dict.fromkeys(range(50), bulk)
    configuration = (bulk if shape == "flat" else {"vocabulary": bulk}) | {"lr": 0.1}
    found = flatten(configuration)
    assert (found["lr"], len(found) <= 100) == (0.1, True)
    assert capsys.readouterr().err.count("hyperparameters are kept") == 1


@pytest.mark.parametrize(
    "value",
    [
        ["DB.PASS", "Madeup1", "HUB.TOKEN", "Madeup2"],
        ["SOLVER.LR", 0.1, "wandb.api_key", "Madeup1"],
        ("pin", 71234),
        "db_pass,Madeup1",
        "DB.PASS Madeup1",
        {"name": "DB_PASSWORD", "value": "Madeup1"},
        "mysql://root:2026/Madeup3@db/x",
        "mysql://root:2026/a?Madeup3@db/x",
    ],
    ids=str,
)
def test_a_secret_is_withheld_where_its_neighbour_names_it_or_it_looks_like_a_port(value):
    shown = repr(flatten({"opts": value}))
    assert (WITHHELD in shown, "Madeup" in shown, "71234" in shown) == (True, False, False)


@pytest.mark.parametrize("secret", ["Madeup4!", "Made up 4", "Made\\up/4'", "Madeup4"])
@pytest.mark.parametrize("form", ["login with {} failed", "It was {}.", "x{}y", "({!r})", "/runs/{}-2/a.pt"])
def test_a_known_secret_is_removed_wherever_it_stands(monkeypatch, secret, form):
    monkeypatch.setenv("DB_PASSWORD", secret)
    for text in form.format(secret), form.format(quote(secret, safe="")):
        assert "Made" not in redacted(text) + redacted_path(text)


def test_a_password_among_the_options_is_known_from_then_on(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())
    assert flatten({"name": "run-Madeup5", "db": {"password": "Madeup5"}})["name"] == WITHHELD
    assert redacted("Access denied for ada/Madeup5.") == f"Access denied for ada/{WITHHELD}."


@pytest.mark.parametrize(
    "value",
    [
        *("q_proj,v_proj", "q_proj, v_proj", "['q_proj', 'v_proj']", "(0.9, 0.999)", "[[64, 64], [32]]", "0,1"),
        *("train[:10%]", "train[10:20]+test[-5%:]", "data/my set/train.csv", "data/run (2)/a.csv", "/Users/Ada L/x"),
        *("UNet2DConditionModel", "Wav2Vec2ForCTC", "StableDiffusionXLImg2ImgPipeline", "GPT2LMHeadModel"),
        *("runs/bs32lr3e4ep10", "l12h768a12seq512", "resnet50x4b256e90", "डेटा/हिंदी/पाठ.txt", "cafe\u0301/ข้อมูล"),
    ],
)
def test_ordinary_values_are_shown(value):
    assert flatten({"option": value}) == {"option": value}


def test_a_count_or_a_switch_is_shown_whatever_its_name_and_a_secret_number_is_not():
    shown = {"max_token": 4096, "class_token": True, "mask_token": 103, "num_pass": 2, "use_auth_token": False}
    shown |= {"max_new_token": "131072", "cls_token": "true"}
    assert flatten(shown) == shown
    assert set(flatten({"token": 83920174, "pin": 1234, "password": 12, "db.pass": 1234}).values()) == {WITHHELD}


@pytest.mark.parametrize("value", ["p@ss(w0rd)", "a,b c d", "and/or log in", "Made[up", "Madeup4!"])
def test_what_only_resembles_a_list_or_a_path_is_withheld(value):
    assert flatten({"option": value}) == {"option": WITHHELD}


def test_a_local_path_may_look_random_but_not_hold_an_issued_token(tmp_path):
    for folder in HEX[:32], str(uuid.UUID(HEX[:32])), "hf_checkpoint-100000", "tmpx8_k2jq9zr1w":
        (path := tmp_path / folder / "artifacts").mkdir(parents=True)
        assert redacted_path(f"{path}/model.pt") == f"{path}/model.pt"
        assert flatten({"out": path}) == {"out": str(path)}
    assert HUB not in redacted_path(f"/scratch/{HUB}/model.pt")
    assert HOOK[-24:] not in flatten({"notify": f"/services/{HOOK}"})["notify"]
