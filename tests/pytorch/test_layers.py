"""Each block's norms, held to a count by hand; and where two runs part."""

import json
import os

import pytest
import torch
from support.fake_record import command
from support.training import learn
from torch import nn

import otel_train
from otel_train._internal.adapters.torch.learning import norms
from otel_train._internal.adapters.torch.learning.updates import UpdateWatch, next_look
from otel_train._internal.runtime import ignored

STEPS = 16
BLOCKS = "embed", "layers.0", "layers.1", "head"


class Net(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(20, 8, sparse=sparse), nn.Linear(8, 8).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(2))
        self.head = nn.Linear(8, 1)

    def forward(self, ids):
        return self.head(self.layers[1](self.layers[0](self.frozen(self.embed(ids)))))


def norm(tensors):
    return float(torch.cat([each.detach().to_dense().double().flatten() for each in tensors]).norm())


def by_hand(model, update, loss_of):
    """The last step's figures. `update` takes a function that gives the loss."""
    blocks = {name: list(model.get_submodule(name).parameters()) for name in BLOCKS}
    for step in range(STEPS):
        ids = torch.randint(20, (6,))
        if step == STEPS - 1:
            before = {name: [each.detach().clone() for each in held] for name, held in blocks.items()}
            twin = Net().to(model.head.weight.dtype)
            twin.load_state_dict(model.state_dict())
            with ignored():
                twin(ids).float().square().mean().backward()
        update(lambda ids=ids: loss_of(ids).float().square().mean())
    return [
        {
            "name": name,
            "step": STEPS,
            "gradient_norm": pytest.approx(norm(each.grad for each in twin.get_submodule(name).parameters()), 1e-4),
            "weight_norm": pytest.approx(norm(before[name]), 1e-4),
            "update_ratio": pytest.approx(norm(map(torch.sub, held, before[name])) / norm(before[name]), 1e-2),
        }
        for name, held in blocks.items()
    ], norm(each.grad for each in twin.parameters() if each.grad is not None)


def updating(way, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, nesterov=True, foreach=way != "sparse" or None)
    if way == "sparse":
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
    if way == "fused and scaled":
        optimizer = torch.optim.Adam(model.parameters(), 0.05, fused=True)
    several = [
        torch.optim.SGD([p for p in model.parameters() if p.dim() == dim], 0.05) for dim in (1, 2) if way == "two"
    ]
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled="scaled" in way)

    def gradients(loss):
        model.zero_grad()
        scaler.scale(found := loss()).backward()
        if "clipped" in way:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        return found

    def update(loss):
        if "closure" in way:
            optimizer.step(lambda: gradients(loss))
            return
        gradients(loss)
        for each in several or [optimizer]:
            scaler.step(each)
        scaler.update()

    return update


WAYS = "plain", "clipped", "scaled", "scaled and clipped", "fused and scaled", "closure", "clipped in a closure"


@pytest.mark.parametrize("way", [*WAYS, "two", "sparse", "bfloat16", "compiled"])
def test_the_norms_equal_a_count_by_hand(finish, report, way):
    model = Net(way == "sparse").to(torch.bfloat16 if way == "bfloat16" else torch.float32)
    called = torch.compile(model, backend="eager") if way == "compiled" else model
    layers, whole = by_hand(model, updating(way, model), called)
    seen = finish()
    assert sorted(report()["layers"], key=lambda each: BLOCKS.index(each["name"])) == layers
    assert seen.value("training.gradient_norm") == pytest.approx(whole, 1e-4)


def test_blocks_take_turns_where_a_copy_of_them_all_would_be_too_large(report, monkeypatch):
    monkeypatch.setitem(norms._COPY_BYTES, "cpu", 400)
    layers, _ = by_hand(model := Net(), updating("plain", model), model)
    found = report()["layers"]
    assert [each["update_ratio"] is None for each in found] == [True, False, False, False]
    assert found[0] == layers[0] | {"update_ratio": None}


def test_a_gan_that_freezes_each_half_in_turn_has_both_halves(report):
    halves = nn.Sequential(nn.Linear(4, 4)), nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in halves]
    for turn in [0, 1] * 12:
        halves[turn].requires_grad_(True), halves[1 - turn].requires_grad_(False)
        learn(optimizers[turn], halves[1](halves[0](torch.randn(4, 4))).square().mean())
    found = {each["name"]: each["step"] for each in report()["layers"]}
    assert found == dict.fromkeys(["Sequential.0", "Linear"], 12)


def test_the_layers_can_be_switched_off(report):
    otel_train.init(skip_checks="layers")
    by_hand(model := Net(), updating("plain", model), model)
    said = report()
    assert (said["layers"], said["checks"]["gradients_not_cleared"]["status"]) == ([], "passed")


def test_ranks_at_different_speeds_share_the_looks_of_the_one_that_looks_less():
    def looks(seconds):
        found = [1]
        while found[-1] < 100_000:
            found.append(next_look(found[-1], seconds, 6, 3.0))
        return found

    assert set(looks(0.03)[:-1]) < set(looks(0.05))
    assert (looks(1.0)[:10], looks(1.0)[-1] - looks(1.0)[-2]) == ([1, 2, 3, 4, 5, 6, 7, 8, 10, 12], 16)


def run(name, seed=0, data_seed=0, other_data_from=None, faster_from=None):
    torch.manual_seed(seed)
    model, data = nn.Linear(8, 1), torch.Generator().manual_seed(data_seed)
    with otel_train.init(run_name=name):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1, 41):
            optimizer.param_groups[0]["lr"] *= 2 if step == faster_from else 1
            data.manual_seed(7) if step == other_data_from else None
            learn(optimizer, model(torch.randn(16, 8, generator=data) + 1234.5).mean().sin())


def test_compare_says_where_runs_part_and_no_record_has_a_sample(report, tmp_path):
    others = {"same": {}, "weights": {"seed": 1}, "data": {"other_data_from": 5}, "rate": {"faster_from": 27}}
    for name, options in {"first": {}, **others}.items():
        run(name, **options)
    asked = "compare", "first", *others, "--dir", os.environ["OTEL_TRAIN_DIR"]
    keys = "same_initial_weights", "same_data", "data_differs_by_step", "first_different_step"
    assert [tuple(map(each.get, keys)) for each in json.loads(command(*asked, "--json")[0])] == [
        (None, None, None, None),
        (True, True, None, None),
        (False, True, None, 1),
        (True, False, 5, 5),
        (True, True, None, 28),
    ]
    assert "differ from step 28" in command(*asked)[0]
    lines = [
        line for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines() if "fingerprints" in line
    ]
    digests = {each for line in map(json.loads, lines) for each in line.get("inputs", {}).values()}
    assert {len(bytes.fromhex(each)) for each in digests} == {6}


def test_a_lone_high_loss_brings_no_reading_of_the_layers_but_two_in_a_row_do(report, monkeypatch):
    read_at, read = [], UpdateWatch.read_weights
    monkeypatch.setattr(UpdateWatch, "read_weights", lambda *a, **k: read_at.append(a[1]) or read(*a, **k))
    optimizer = torch.optim.SGD((model := nn.Linear(8, 1)).parameters(), 0.0001)
    for step in range(1, 201):
        (model(torch.ones(4, 8)).mean() + (500 if step in (150, 170, 180, 181) else 100)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [step for step in read_at if step > 128] == [181]


def test_a_model_with_many_tensors_is_read_less_often():
    assert [next_look(128, 0.04, tensors, 1e9) for tensors in (6, 128, 1024)] == [512, 4096, 32768]
