"""A plain loop."""

import copy
import itertools

import parts
import torch
from parts import plan
from torch import distributed, nn

model = net = parts.Net()
if parts.ranks > 1:
    distributed.init_process_group("gloo")
if plan.case == "tensor parallel":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    split = {"middle": ColwiseParallel(), "head": RowwiseParallel()}
    parallelize_module(net, init_device_mesh("cpu", (2,)), split)
elif parts.ranks > 1:
    model = nn.parallel.DistributedDataParallel(net)
optimizer = parts.optimizer_of(net)
schedule, loader, step = parts.schedule_of(optimizer), parts.loader(), 0
critic = copy.deepcopy(net) if plan.case == "GAN" else None
for_critic = critic and parts.optimizer_of(critic)

if parts.is_resumed:
    saved = torch.load("last.pt")
    net.load_state_dict(parts.renamed(saved["model"]) if plan.case == "lost weights" else saved["model"], strict=False)
    if plan.case != "lost optimizer":
        optimizer.load_state_dict(saved["optimizer"])
    if plan.case != "lost schedule":
        schedule.load_state_dict(saved["schedule"])
    step = saved["step"]

for epoch in range(step // plan.epoch_steps, plan.epochs):
    if plan.case == "two ranks":
        loader.sampler.set_epoch(epoch)  # type: ignore[union-attr]
    used = 0 if plan.case == "lost place" else step % plan.epoch_steps * plan.accumulation
    for at, batch in enumerate(itertools.islice(loader, used, parts.BATCHES), 1):
        if critic and for_critic:
            for_critic.zero_grad()
            critic.train()(**batch)["loss"].backward()
            for_critic.step()
        loss = model(**batch)["loss"] + (critic.eval()(**batch)["loss"] if critic else 0)
        (loss / plan.accumulation).backward()
        if at % plan.accumulation:
            continue
        if plan.clips and plan.case != "tensor parallel":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if plan.case != "no zero_grad":
            optimizer.zero_grad()
        step += 1
        if step == plan.onset - 1:
            with torch.no_grad():
                model.eval()(**batch)
            model.train(plan.case != "left in eval")
        if step == plan.stop and not parts.is_resumed:
            kept = {"model": net, "optimizer": optimizer, "schedule": schedule}
            torch.save({name: each.state_dict() for name, each in kept.items()} | {"step": step}, "last.pt")
            raise KeyboardInterrupt
if parts.ranks > 1:
    distributed.barrier()
    distributed.destroy_process_group()
