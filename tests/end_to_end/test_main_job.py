"""`opentelemetry-instrument python train.py`, on scripts that know nothing of this package."""

import os
from pathlib import Path

import pytest

from otel_train._internal.schema import catalog, phases

EXAMPLE = Path(__file__).parents[2] / "examples" / "tiny_gpt.py"

SCRIPT = """
    import hashlib, json, os, random, sys, time
    import numpy as np
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.drop, self.head = nn.Embedding(20, 8, padding_idx=0), nn.Dropout(), nn.Linear(8, 20)

        def forward(self, ids):
            return self.head(self.drop(self.embed(ids)))

    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    rows = [{"ids": torch.randint(1, 20, (6,)) * (torch.arange(6) < 6 - 2 * (at % 3))} for at in range(22)]
    loader = torch.utils.data.DataLoader(rows, batch_size=4, shuffle=True, num_workers=int(sys.argv[1]))
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    said = {"losses": [], "samples": 0, "tokens": 0, "positions": 0}
    for epoch in range(3):
        model.train()
        for batch in loader:
            ids = batch["ids"]
            loss = nn.functional.cross_entropy(model(ids).transpose(1, 2), ids) * random.random() * np.random.rand()
            optimizer.zero_grad()
            loss.backward()
            said["norm"] = nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
            optimizer.step()
            said["losses"].append(loss.item())
            said["samples"] += len(ids)
            said["tokens"] += int((ids != 0).sum())
            said["positions"] += ids.numel()
            time.sleep(0.05)  # so that exports happen in mid-run
        model.eval()
        with torch.no_grad():
            for batch in loader:
                model(batch["ids"])
        torch.save(model.state_dict(), "model.pt")
    said["size"] = os.path.getsize("model.pt")
    state = [random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]]
    state += [torch.get_rng_state().tolist(), [each.tolist() for each in model.parameters()]]
    said["state"] = hashlib.sha256(repr(state).encode()).hexdigest()
    print(json.dumps(said))
"""
OFTEN = {"OTEL_METRIC_EXPORT_INTERVAL": "100", "OTEL_BSP_SCHEDULE_DELAY": "100"}


@pytest.mark.parametrize("receiver", ["grpc", "http/protobuf"], indirect=True)
def test_what_reaches_the_receiver_is_what_the_script_counted(run_script, receiver):
    flags = ["--train_total_steps", "18", "--train_peak_flops", "1G"]
    outcome = run_script(SCRIPT, "0", flags=flags, **receiver.variables, **OFTEN)
    said, seen = outcome.said, receiver.telemetry

    assert seen.step_values("training.loss") == said["losses"]
    assert seen.step_values("training.step.number") == list(range(1, 19))
    expected = {
        "steps": 18,
        "samples": said["samples"],
        "tokens": said["tokens"],
        "flops": said["positions"] * 3 * 2 * 8 * 20,
        "loss": said["losses"][-1],
        "gradient_norm": said["norm"],
        "learning_rate": 0.01,
        "nonfinite_steps": 0,
        "checkpoint.size": said["size"],
        "run.step": 18,
        "run.planned_steps": 18,
    }
    assert {name: seen.value(f"training.{name}") for name in expected} == expected
    assert seen.value("training.mfu") == pytest.approx(seen.value("training.flop.throughput") / 1e9)
    steady = [span["training.step.duration"] for span in seen.spans("training.step")[5:]]
    assert seen.value("training.step.throughput") == pytest.approx(13 / sum(steady))
    assert [seen.value(f"training.{name}.duration").count for name in ("step", "epoch", "checkpoint")] == [18, 3, 3]

    run, epochs = seen.span("training.run"), seen.spans("training.epoch")
    assert sum(seen.phases.values()) == pytest.approx(seen.value("training.run.elapsed_time"))
    assert sum(seen.phases.values()) == pytest.approx(run.seconds, abs=1e-5)
    assert set(seen.phases) == set(phases.NAMES) - {"stalled", "rollout", "compilation"}
    assert [step.parent for step in seen.spans("training.step")] == [epoch.id for epoch in epochs for _ in range(6)]
    for name in ("training.evaluation", "training.checkpoint"):
        assert [span["training.step.number"] for span in seen.spans(name)] == [6, 12, 18]
    by_id = {span.id: span for span in seen.all_spans}
    for child in (span for span in seen.all_spans if span is not run):
        assert by_id[child.parent].start <= child.start <= child.end <= by_id[child.parent].end

    assert seen.state == run["training.run.state"] == "completed"
    live = [point for point in seen.all_points if point.attributes.get("training.run.state") == "running"]
    assert any(point.value == 1 for point in live)
    assert any(point.name == "training.run.remaining_time" for point in seen.all_points)
    assert [event.name for event in seen.events] == ["training.run.start", "training.run.end"]
    identity = {"training.run.id": run["training.run.id"], "training.run.name": "train", "training.rank": 0}
    for each in (*seen.all_spans, *seen.all_points, *seen.events):
        assert identity.items() <= each.attributes.items()
    listed = {(metric.name, metric.kind, metric.unit) for metric in catalog.METRICS}
    assert {(point.name, point.kind, point.unit) for point in seen.all_points} <= listed

    assert outcome.stderr.startswith("otel-train: train completed")
    assert "18 steps, 3 epochs, 3 evaluations, 3 checkpoints" in outcome.stderr


def test_weights_and_random_state_are_the_same_and_loader_workers_export_nothing(run_script, receiver):
    bare = run_script(SCRIPT, "2", instrumented=False)
    watched = run_script(SCRIPT, "2", **receiver.variables, **{**OFTEN, "OTEL_METRIC_EXPORT_INTERVAL": "10"})
    assert watched.stdout == bare.stdout
    seen = receiver.telemetry
    assert seen.step_values("training.samples") == [4, 4, 4, 4, 4, 2] * 3
    exports = {point.export for point in seen.all_points}
    steps = [point.value for point in seen.all_points if point.name == "training.steps"]
    assert (len(steps), steps[-1]) == (len(exports), 18), watched.stderr
    assert watched.stderr.count("otel-train:") == 1


def test_the_example_runs_unedited(run_script, receiver):
    assert "otel" not in EXAMPLE.read_text().lower()
    outcome = run_script(EXAMPLE, "--epochs", "2", "--characters", "12801", **receiver.variables)
    seen = receiver.telemetry
    windows = 200 - 10
    assert [seen.value(f"training.{name}") for name in ("steps", "samples", "tokens")] == [
        12,
        2 * windows,
        128 * windows,
    ]
    vocabulary = (seen.info["training.parameters"] - 64 * 96 - 2 * (12 * 96 * 96 + 13 * 96) - 2 * 96) / (2 * 96 + 1)
    per_token = 6 * (2 * 12 * 96 * 96 + 96 * vocabulary) + 12 * 2 * 96 * 64
    assert seen.value("training.flops") == per_token * 128 * windows
    assert f"training loss {seen.value('training.loss'):.3f}" in outcome.stdout.splitlines()[-1]


@pytest.mark.fresh
def test_a_model_compiled_by_inductor(run_script, receiver, program):
    program("g++")
    script = """
        import json, torch
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 1))
        compiled, optimizer, losses = torch.compile(model, fullgraph=True), torch.optim.SGD(model.parameters()), []
        for _ in range(12):
            loss = compiled(torch.randint(9, (3, 5))).mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(json.dumps([losses, torch._dynamo.utils.counters["stats"]["unique_graphs"]]))
    """
    losses, graphs = run_script(script, **receiver.variables).said
    seen = receiver.telemetry
    assert (seen.step_values("training.loss"), graphs) == (losses, 1)
    assert (seen.value("training.samples"), seen.value("training.tokens")) == (36, 180)


def test_two_ranks_each_report_and_only_the_first_prints(run_script, receiver):
    script = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo", init_method="file://" + __file__ + ".store", world_size=2,
                                rank=int(os.environ["RANK"]))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8, bias=False))
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()
        dist.destroy_process_group()
    """
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
    outcome = run_script(
        script, launcher=launcher, OTEL_TRAIN_RUN_ID="job", GLOO_SOCKET_IFNAME=loopback, **receiver.variables
    )
    for rank in (0, 1):
        seen = receiver.telemetry.where("training.rank", rank)
        assert [seen.value(f"training.{name}") for name in ("steps", "samples", "flops")] == [5, 20, 5 * 1024]
        assert (seen.info["training.world_size"], seen.info["training.run.id"]) == (2, "job")
    assert outcome.stderr.count("otel-train:") == 1


@pytest.mark.parametrize(
    ("error", "code", "state"), [("ValueError", 1, "failed"), ("KeyboardInterrupt", -2, "interrupted")]
)
def test_an_uncaught_error_ends_the_run_and_keeps_the_exit_code(run_script, receiver, error, code, state):
    script = f"""
        import os, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        os.unfinished = iter(torch.utils.data.DataLoader([1, 2]))  # freed late in the interpreter's exit
        for number in range(5):
            model(torch.ones(1, 2)).sum().backward()
            if number == 3:
                raise {error}
            optimizer.step()
    """
    assert "Exception ignored" not in run_script(script, code=code, **receiver.variables).stderr
    seen = receiver.telemetry
    assert (seen.state, seen.value("training.steps")) == (state, 3)
    assert seen.step_values("error.type") == [None, None, None, error]
