"""Needs the adapter in examples/otel-train-ignite."""

import job
import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint
from ignite.metrics import Loss
from torch.nn.functional import mse_loss

model, validation = job.network(), job.loader(32)
trainer = create_supervised_trainer(model, torch.optim.Adam(model.parameters(), lr=0.01), mse_loss)
evaluator = create_supervised_evaluator(model, {"val_loss": Loss(mse_loss)})
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))
trainer.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint({"model": model}, job.temporary_folder()))
trainer.run(job.loader(), max_epochs=job.EPOCHS)
