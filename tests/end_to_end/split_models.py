"""One small transformer on four ranks, split in each way that the arguments name. Each is a run of that name."""

import json
import sys

import torch
from torch import distributed, nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import otel_train

STEPS, BATCH, LENGTH, WIDTH, HEAD, WORDS, BLOCKS = 6, 8, 5, 16, 4, 12, 4


class Block(nn.Module):
    def __init__(self, first, last):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH) if first else nn.Identity()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.head = nn.Linear(WIDTH, WORDS, bias=False) if last else nn.Identity()

    def forward(self, x):
        x = self.words(x)
        heads = [each(x).view(len(x), LENGTH, -1, HEAD).transpose(1, 2) for each in (self.query, self.key, self.value)]
        mixed = nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.head(x + self.out(mixed))


def whole_model():
    torch.manual_seed(0)
    return nn.Sequential(*(Block(at == 0, at == BLOCKS - 1) for at in range(BLOCKS))), torch.randint(
        WORDS, (BATCH, LENGTH)
    )


def loss_of(logits, ids):
    return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def train(pipeline=1, data=1, tensor=1, schedule="ScheduleGPipe", stages_each=1):
    mesh = init_device_mesh("cpu", (pipeline, data, tensor), mesh_dim_names=("pp", "dp", "tp"))
    model, ids = whole_model()
    plan = {**{name: ColwiseParallel() for name in ("query", "key", "value")}, "out": RowwiseParallel()}
    for block in model if tensor > 1 else ():
        parallelize_module(block, mesh["tp"], plan)
    stages, place = pipeline * stages_each, mesh["pp"].get_local_rank()
    parts = {at: model[at * BLOCKS // stages : (at + 1) * BLOCKS // stages] for at in range(place, stages, pipeline)}
    for part in parts.values() if data > 1 else ():
        fsdp.fully_shard(part, mesh=mesh["dp"], reshard_after_forward=False)
    optimizer = torch.optim.SGD(nn.ModuleList(parts.values()).parameters(), lr=0)
    if pipeline > 1:
        cpu, group = torch.device("cpu"), mesh["pp"].get_group()
        own = [pipelining.PipelineStage(part, at, stages, cpu, group=group) for at, part in parts.items()]
        runner = getattr(pipelining, schedule)(own if stages_each > 1 else own[0], 4, loss_fn=loss_of)
    mine = ids.chunk(data)[mesh["dp"].get_local_rank()]
    for batch in DataLoader(mine.repeat(STEPS, 1), len(mine)):
        optimizer.zero_grad()
        if pipeline > 1:
            runner.step(*[batch] * (place == 0), target=batch)
        else:
            loss_of(parts[0](batch), batch).backward()
        optimizer.step()
    return [
        mesh[name].get_local_rank() if mesh[name].size() > 1 or name == "dp" else None for name in ("dp", "pp", "tp")
    ]


distributed.init_process_group("gloo")
roles = {}
for name, layout in json.loads(sys.argv[1]).items():
    with otel_train.init(run_name=name, run_id=name):
        roles[name] = train(**layout)
everyone = [None] * distributed.get_world_size()
distributed.all_gather_object(everyone, roles)
if distributed.get_rank() == 0:
    model, ids = whole_model()
    tokens = STEPS * BATCH * LENGTH
    for_a_token = BLOCKS * (4 * WIDTH * WIDTH + 2 * LENGTH * WIDTH) + WIDTH * WORDS
    figures = {"steps": STEPS, "samples": STEPS * BATCH, "tokens": tokens, "flops": 6 * tokens * for_a_token}
    figures |= {"parameters": sum(each.numel() for each in model.parameters()), "loss": loss_of(model(ids), ids).item()}
    print(json.dumps([figures, everyone]))
distributed.barrier()
distributed.destroy_process_group()
