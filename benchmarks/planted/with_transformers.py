"""The Trainer of Transformers."""

from typing import Any

import parts
import torch
from parts import plan
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainerCallback, TrainingArguments

SAVE = f"out/checkpoint-{plan.stop}"
WITH_OWN_LOADER = "no set_epoch", "no sampler", "whole stream", "split stream", "full batch", "replay buffer"


class OwnTrainer(Trainer):
    def get_train_dataloader(self) -> Any:
        return parts.loader() if plan.case in WITH_OWN_LOADER else super().get_train_dataloader()

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if plan.case == "lost schedule" and checkpoint:
            optimizer.load_state_dict(torch.load(f"{checkpoint}/optimizer.pt"))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)


class Stop(TrainerCallback):
    def on_save(self, *_: Any, **__: Any) -> None:
        if not parts.is_resumed:
            raise KeyboardInterrupt


model = parts.Net()
if plan.case == "no zero_grad":
    vars(model)["zero_grad"] = lambda: None
if plan.case == "lost weights" and parts.is_resumed:
    save_file(parts.renamed(load_file(f"{SAVE}/model.safetensors")), f"{SAVE}/model.safetensors")
optimizer = parts.optimizer_of(model)
arguments = TrainingArguments(
    "out",
    max_steps=parts.STEPS,
    per_device_train_batch_size=plan.batch,
    gradient_accumulation_steps=plan.accumulation,
    max_grad_norm=1.0 if plan.clips else 0.0,
    save_strategy="steps" if plan.stop else "no",
    save_steps=plan.stop or 500,
    save_only_model=plan.case == "lost optimizer",
    ignore_data_skip=plan.case == "lost place",
    seed=plan.seed,
    use_cpu=True,
    ddp_backend="gloo" if parts.ranks > 1 else None,
    disable_tqdm=True,
    report_to=[],
)
optimizers = optimizer, parts.schedule_of(optimizer)
trainer = OwnTrainer(model, arguments, train_dataset=parts.rows(), optimizers=optimizers, callbacks=[Stop()])
trainer.train(SAVE if parts.is_resumed else None)
