import job
import torch
from torch.nn.functional import mse_loss

model, batches, folder = job.network(), job.loader(), job.temporary_folder()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.STEPS)
for _ in range(job.EPOCHS):
    for x, y in batches:
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        schedule.step()
    torch.save(model.state_dict(), folder / "model.pt")
