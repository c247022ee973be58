import job
import torch
from torch.nn.functional import mse_loss
from transformers import Trainer, TrainingArguments


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = job.network()

    def forward(self, x, labels):
        return {"loss": mse_loss(self.network(x), labels)}


def rows(samples):
    return [{"x": x, "labels": y} for x, y in zip(*job.arrays(samples), strict=True)]


arguments = TrainingArguments(
    str(job.temporary_folder()),
    num_train_epochs=job.EPOCHS,
    per_device_train_batch_size=job.BATCH_SIZE // 2,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to=[],
)
Trainer(Regression(), arguments, train_dataset=rows(job.SAMPLES), eval_dataset=rows(32)).train()
