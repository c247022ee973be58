"""Two workers on a local cluster, each with half of every batch."""

import tempfile

import job
import ray
import torch
from ray.train import Checkpoint, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device, prepare_model
from torch.nn.functional import mse_loss


def train(config):
    model, shard = prepare_model(config["model"]), ray.train.get_dataset_shard("train")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["steps"])
    for _ in range(config["epochs"]):
        for batch in shard.iter_torch_batches(batch_size=config["batch_size"], device=get_device()):
            optimizer.zero_grad()
            loss = mse_loss(model(batch["x"]), batch["y"])
            loss.backward()
            optimizer.step()
            schedule.step()
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), f"{folder}/model.pt")
            ray.train.report({"last_loss": loss.item()}, Checkpoint.from_directory(folder))


ray.init(address="local", num_cpus=4, include_dashboard=False)
rows = ray.data.from_items([{"x": x, "y": y} for x, y in zip(*job.arrays(), strict=True)], override_num_blocks=2)
settings = {"model": job.network(), "epochs": job.EPOCHS, "steps": job.STEPS, "batch_size": job.BATCH_SIZE // 2}
TorchTrainer(
    train,
    train_loop_config=settings,
    datasets={"train": rows},
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=str(job.temporary_folder())),
).fit()
