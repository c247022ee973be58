import job
import torch
from accelerate import Accelerator
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

accelerator, model, folder = Accelerator(gradient_accumulation_steps=2), job.network(), job.temporary_folder()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.STEPS)
halves = DataLoader(job.loader().dataset, job.BATCH_SIZE // 2)
model, optimizer, halves, schedule = accelerator.prepare(model, optimizer, halves, schedule)
for _ in range(job.EPOCHS):
    for x, y in halves:
        with accelerator.accumulate(model):
            accelerator.backward(mse_loss(model(x), y))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    accelerator.save_state(folder)
