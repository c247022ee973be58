"""Layers' norms, duplicate data and a NaN's origin on two real ranks, and on the simulated device."""

import json
from pathlib import Path

import pytest
import torch
from support.fake_record import command
from support.launchers import LOOPBACK, NO_EXPORT, forking_torchrun
from support.reports import findings_in, report_in

RANKS = """
    import copy, json, sys, time, torch, otel_train
    from torch import distributed, nn
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from torch.utils.data import DataLoader, DistributedSampler
    from otel_train._internal.runtime import ignored, runs

    distributed.init_process_group("gloo")
    rank, mesh, cpu = distributed.get_rank(), init_device_mesh("cpu", (2,)), torch.device("cpu")
    ways = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp": lambda it: FullyShardedDataParallel(it, device_id=cpu, auto_wrap_policy=ModuleWrapPolicy([nn.Linear])),
        "fsdp_original": lambda it: FullyShardedDataParallel(it, device_id=cpu, use_orig_params=True),
        "fsdp2": lambda it: fully_shard(it, mesh=mesh),
        "tensor": lambda it: parallelize_module(it, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}),
    }
    torch.manual_seed(0)
    data, counted = torch.randn(96, 8), {}

    def norm(tensors):
        return float(torch.cat([each.detach().flatten() for each in tensors]).norm())

    def train(name, way, is_split, bad=None, clears=True):
        model = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 3))
        whole, rows = copy.deepcopy(model), data.clone()
        if bad:
            rows[bad] = torch.nan
        with otel_train.init(run_name=name, run_id=name, dir=name):
            model = ways[way](model)
            optimizer = torch.optim.SGD(model.parameters(), 0.1 if clears else 1e-4)
            sampler = DistributedSampler(rows, shuffle=False) if is_split else None
            for step, x in zip(range(12), DataLoader(rows, 4, sampler=sampler)):
                if clears:
                    optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
                if name == "same":
                    runs.tick()
                    time.sleep(0.1)
        with ignored():
            for x in data.split(8 if is_split else 4)[:12]:
                whole.zero_grad()
                whole(x).square().mean().backward()
                seen = [(norm(p.grad for p in whole[at].parameters()), norm(whole[at].parameters())) for at in (0, 2)]
                for each in whole.parameters():
                    each.data -= 0.1 * each.grad
        counted[name] = [[gradient, weight, 0.1 * gradient / weight] for gradient, weight in seen]

    for way in sys.argv[1:]:
        train(way, way, is_split=way != "tensor")
    train("same", "ddp", is_split=False)
    train("same shards", "fsdp", is_split=False, clears=False)
    train("nan", "ddp", is_split=True, bad=21)
    if not rank:
        print(json.dumps(counted))
    distributed.barrier()
    distributed.destroy_process_group()
"""


def test_on_two_ranks_the_layers_are_the_whole_models_and_only_replicas_must_differ_in_data(run_script, tmp_path):
    ways = ["ddp", "fsdp", "fsdp_original", "tensor", *(["fsdp2"] if torch.__version__ >= "2.6" else [])]
    outcome = run_script(RANKS, *ways, launcher=forking_torchrun(2), **LOOPBACK, **NO_EXPORT)
    for way in ways:
        said = report_in(tmp_path / way)
        figures = [[each["gradient_norm"], each["weight_norm"], each["update_ratio"]] for each in said["layers"]]
        assert [each["name"] for each in said["layers"]] == ["0", "2"], way
        assert figures == [pytest.approx(each, 1e-3) for each in outcome.said[way]], way
        assert findings_in(said) == {}, way
        assert said["checks"]["duplicate_data"]["status"] == ("not_checked" if way == "tensor" else "passed")
    assert list(findings_in(report_in(tmp_path / "same"))) == ["duplicate_data"]
    assert list(findings_in(report_in(tmp_path / "same shards"))) == ["gradients_not_cleared", "duplicate_data"]
    assert "duplicate_data on rank" in outcome.stderr
    found = findings_in(report_in(tmp_path / "nan"))["diverged"]
    assert (found["ranks"], found["step"], found["origin"]["samples"]) == ([1], 3, [21])


ON_A_DEVICE = f"""
    import json, sys, torch
    from pathlib import Path
    from torch import nn
    from torch.utils.data import DataLoader
    sys.path.append({str(Path(__file__).parents[1])!r})
    from support import device

    gpu, waits = device.start("nccl2", 0, Path.cwd()), []
    wait = gpu.synchronize
    gpu.synchronize = lambda *stream: (waits.append(step), wait(*stream))
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(160, 4)
    data[150] = torch.nan
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for step, x in enumerate(DataLoader(data, 4), 1):
        gpu.launch(0.002)
        model(x).square().mean().backward()
        optimizer.step()
        if step == 32:
            last = torch._C.TensorBase.item(torch.cat([each.grad.flatten() for each in model[1].parameters()]).norm())
    print(json.dumps([sorted(set(waits)), last]))
"""


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the simulated device follows PyTorch 2.16")
def test_on_a_device_nothing_waits_and_the_advised_rerun_gives_the_rest(run_script, tmp_path):
    first = run_script(ON_A_DEVICE, **NO_EXPORT)
    said, (waits, norm) = report_in(tmp_path / ".otel-train"), first.said
    found = findings_in(said)
    assert (waits, list(found)) == ([], ["diverged", "gradients_not_cleared"])
    assert (said["layers"][1]["step"], said["layers"][1]["gradient_norm"]) == (32, pytest.approx(norm, 1e-4))
    assert found["diverged"]["origin"] == {
        "source": None,
        "module": None,
        "operation": None,
        "samples": [148, 149, 150, 151],
    }
    assert "`export OTEL_TRAIN_INSPECT_STEP=38`" in found["diverged"]["advice"]
    assert "OTEL_TRAIN_INSPECT_STEP=38" in first.stderr
    for each in tmp_path.iterdir():  # the device's own files
        each.unlink() if each.is_file() and each.suffix != ".py" else None
    again = run_script(ON_A_DEVICE, **NO_EXPORT, OTEL_TRAIN_INSPECT_STEP="38")
    origin = findings_in(report_in(tmp_path / ".otel-train"))["diverged"]["origin"]
    assert (again.said[0], origin["source"], origin["samples"]) == ([1, 37, 38], "input", [150])
    assert json.loads(command("compare", "--dir", tmp_path / ".otel-train", "--json")[0])[1]["same_losses"] is True
