"""Real ranks on the CPU, which train one model after another in each way of sharing the work."""

import json
from pathlib import Path

import pytest
import torch
from support.fake_record import command
from support.launchers import NO_EXPORT, forking_torchrun

SCRIPT = """
    import sys, torch, otel_train
    from torch import distributed, nn
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    distributed.init_process_group("gloo")
    mesh, cpu = init_device_mesh("cpu", (2,)), torch.device("cpu")
    ways = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp": lambda model: FullyShardedDataParallel(model, device_id=cpu),
        "fsdp_original": lambda model: FullyShardedDataParallel(model, device_id=cpu, use_orig_params=True),
        "fsdp2": lambda model: fully_shard(model, mesh=mesh),
    }
    def train(name, model, x):
        with otel_train.init(run_name=name, run_id=name, peak_flops="1T"):
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(5):
                model(x).sum().backward()
                optimizer.step()
    for name in sys.argv[1:]:
        train(name, ways[name](nn.Sequential(nn.Linear(8, 8, bias=False))), torch.randn(4, 8, requires_grad=True))
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    parallelize_module(model, mesh, {"1": ColwiseParallel(), "2": RowwiseParallel()})
    train("tensor", model, torch.arange(5)[None])
    distributed.barrier()
    distributed.destroy_process_group()
"""


LAYOUTS = {
    "tensor": {"tensor": 4},
    "tensor_data": {"tensor": 2, "data": 2},
    "pipeline": {"pipeline": 4},
    "pipeline_data": {"pipeline": 2, "data": 2, "schedule": "Schedule1F1B"},
    "pipeline_tensor": {"pipeline": 2, "tensor": 2},
    "interleaved": {"pipeline": 2, "tensor": 2, "schedule": "ScheduleInterleaved1F1B", "stages_each": 2},
    "zero_bubble": {"pipeline": 2, "data": 2, "schedule": "ScheduleInterleavedZeroBubble", "stages_each": 2},
}


def test_ranks_add_up_to_the_job(run_script, receiver):
    # The second FSDP of PyTorch 2.4 needs a GPU.
    ways = ["ddp", "fsdp", "fsdp_original", *(["fsdp2"] if torch.__version__ >= "2.6" else [])]
    run_script(SCRIPT, *ways, launcher=forking_torchrun(2), GLOO_SOCKET_IFNAME="lo", **receiver.variables)

    def ranks(name):
        return [receiver.telemetry.where("training.run.name", name).where("training.rank", rank) for rank in (0, 1)]

    for way in ways:
        for seen in ranks(way):
            assert (seen.info["training.parameters"], seen.info["training.trainable_parameters"]) == (64, 64), way
            assert (seen.value("training.flops"), seen.value("training.samples")) == (5 * 1536, 5 * 4), way
            assert seen.value("training.mfu") == pytest.approx(seen.value("training.step.throughput") * 1536 / 1e12)
    shared = ranks("tensor")
    assert [sum(seen.value(f"training.{name}") for seen in shared) for name in ("tokens", "samples")] == [25, 5]
    assert [(seen.info["training.parameters"], seen.value("training.flops")) for seen in shared] == [
        (200, 5 * 3 * 1280 / 2)
    ] * 2


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the script uses later schedules, and FSDP on a CPU")
def test_a_split_model_has_the_figures_of_the_whole_one_and_each_rank_its_role(run_script, receiver, tmp_path):
    script, options = (
        Path(__file__).with_name("split_models.py"),
        {"launcher": forking_torchrun(4), **receiver.variables},
    )
    outcome = run_script(script, json.dumps(LAYOUTS), GLOO_SOCKET_IFNAME="lo", **options)
    (whole, roles), got = outcome.said, {}
    for name in LAYOUTS:
        report = json.loads(command("report", name, "--dir", str(tmp_path), "--json")[0])
        got[name] = {figure: report[figure] for figure in whole}
        if roles[0][name][1] is not None:  # a stage's gradients are only a part of the model's
            assert "gradient_norm" not in report["scalars"]
        for rank in range(4):
            info = receiver.telemetry.where("training.run.name", name).where("training.rank", rank).info
            assert [info.get(f"training.role.{each}") for each in ("data", "pipeline", "tensor")] == roles[rank][name]
    assert got == dict.fromkeys(LAYOUTS, pytest.approx(whole))
    assert "rank 0's only; the report covers all 4 ranks" in outcome.stderr


OTHER_SPLITS = """
    import torch, otel_train
    from torch import distributed, nn
    from torch.distributed import pipelining
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.experimental import context_parallel

    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    mesh, ids = init_device_mesh("cpu", (ranks,)), torch.ones(4, 8, dtype=torch.int64)

    def by_context():
        part = ids.clone()
        with context_parallel(mesh, buffers=[part], buffer_seq_dims=[1]):
            model(part).sum().backward()

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(distribute_tensor(torch.ones(4, 6, 6), mesh, [Shard(0)]))

        def forward(self, x):  # as if each expert had been sent an equal part of all the tokens
            own = self.weights.to_local()
            return (x.view(len(own), -1, 6) @ own).view_as(x)

    def by_stage():
        runner.step(*[ids] * (rank == 0), target=ids)
        if rank in (0, ranks - 1):
            distributed.all_reduce(model.weight.grad, group=ends)

    for name in ["context", "experts", *["tied"] * (ranks > 1)]:
        with otel_train.init(run_name=name, run_id=name):
            words, head = nn.Embedding(10, 6), nn.Linear(6, 10, bias=False)
            model = nn.Sequential(words, *[Experts()] * (name == "experts"), head)
            if name == "tied":
                model = words if rank == 0 else head if rank == ranks - 1 else nn.Linear(6, 6, bias=False)
                stage = pipelining.PipelineStage(model, rank, ranks, torch.device("cpu"))
                ends = distributed.new_group([0, ranks - 1])
                runner = pipelining.ScheduleGPipe(stage, 4, loss_fn=lambda output, _: output.sum())
            optimizer = torch.optim.SGD(model.parameters(), 0, foreach=False)
            for _ in range(3):
                optimizer.zero_grad()
                ways = {"context": by_context, "tied": by_stage}
                ways.get(name, lambda *_: model(ids.chunk(ranks)[rank]).sum().backward())()
                optimizer.step()
    distributed.barrier()
    distributed.destroy_process_group()
"""


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the script uses context parallelism")
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_context_and_expert_parallelism_and_tied_stages_give_the_whole_models_figures(run_script, tmp_path, ranks):
    run_script(OTHER_SPLITS, launcher=forking_torchrun(ranks), GLOO_SOCKET_IFNAME="lo", **NO_EXPORT)
    middle = 36 * (ranks - 2)
    for name, parameters, products in [("context", 120, 60), ("experts", 264, 96), ("tied", 60 + middle, 60 + middle)][
        : 1 + ranks
    ]:
        report = json.loads(command("report", name, "--dir", str(tmp_path), "--json")[0])
        got = [report[figure] for figure in ("samples", "tokens", "parameters", "flops")]
        assert (name, got) == (name, [12, 96, parameters, 6 * 96 * products])
