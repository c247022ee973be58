import job
import lightning
import torch
from torch.nn.functional import mse_loss

fabric, model, folder = lightning.Fabric(devices=1), job.network(), job.temporary_folder()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.STEPS)
model, optimizer = fabric.setup(model, optimizer)
batches = fabric.setup_dataloaders(job.loader())
for _ in range(job.EPOCHS):
    for x, y in batches:
        optimizer.zero_grad()
        fabric.backward(mse_loss(model(x), y))
        optimizer.step()
        schedule.step()
    fabric.save(folder / "model.ckpt", {"model": model, "optimizer": optimizer})
