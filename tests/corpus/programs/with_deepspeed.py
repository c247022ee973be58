"""For two ranks."""

import deepspeed
import torch
from counting import run, size_of
from torch import distributed, nn


def zero(stage, count, dtype=torch.float32, **more):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    count.set(parameters=size_of(model))
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, **more}
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0}
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model[::2]])
    engine, _, loader, _ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=config, training_data=list(torch.randn(96, 8).to(dtype))
    )
    losses, ranks = [], distributed.get_world_size()
    for number, x in enumerate(loader, 1):
        losses.append(engine(x).float().square().mean())
        engine.backward(losses[-1])
        engine.step()
        count.figures.update(samples=len(x) * ranks)
        if number % 6 == 0:
            engine.save_checkpoint("saved")
            count.figures.update(saves=1)
    distributed.all_reduce(loss := (losses[-1] + losses[-2]).detach() / 2 / ranks)
    count.set(steps=engine.global_steps, loss=loss.item(), flops=count.figures["flops"] * ranks)
    return [each for group in optimizer.param_groups for each in group["params"]] or losses


deepspeed.get_accelerator().is_fp16_supported = lambda: True  # any CPU can, if slowly
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
run(
    {
        **{f"zero_{stage}": lambda count, stage=stage: zero(stage, count) for stage in (1, 2, 3)},
        "fp16": lambda count: zero(2, count, torch.half, fp16={"enabled": True, "initial_scale_power": 19}),
    }
)
