"""Lightning's trainer."""

from typing import Any

import lightning
import parts
import torch
from parts import plan


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net, self.strict_loading = parts.Net().train(), False

    def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.net(**batch)["loss"]

    def configure_optimizers(self) -> Any:
        optimizer = parts.optimizer_of(self.net)
        schedule = {"scheduler": parts.schedule_of(optimizer), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def optimizer_zero_grad(self, *arguments: Any) -> None:
        if plan.case != "no zero_grad":
            super().optimizer_zero_grad(*arguments)

    def on_train_epoch_start(self) -> None:
        if plan.case == "seed in each epoch":
            torch.manual_seed(1)

    def on_train_batch_end(self, _: Any, batch: Any, at: int) -> None:
        if not (at + 1) % plan.accumulation and self.global_step == plan.onset - 1:
            with torch.no_grad():
                self.net.eval()(**batch)
            self.net.train(plan.case != "left in eval")

    def on_train_batch_start(self, *_: Any) -> None:
        if self.global_step == plan.stop and not parts.is_resumed:
            raise RuntimeError("stopped")

    def on_load_checkpoint(self, saved: dict[str, Any]) -> None:
        if plan.case == "lost weights":
            saved["state_dict"] = parts.renamed(saved["state_dict"])
        elif plan.case in ("lost optimizer", "lost schedule"):
            saved["optimizer_states" if plan.case == "lost optimizer" else "lr_schedulers"] = []


in_epoch = plan.stop if plan.stop and plan.stop % plan.epoch_steps else None
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=parts.ranks,
    strategy="ddp" if parts.ranks > 1 else "auto",
    use_distributed_sampler=plan.case != "no sampler",
    max_steps=parts.STEPS,
    accumulate_grad_batches=plan.accumulation,
    gradient_clip_val=1.0 if plan.clips else None,
    callbacks=[
        lightning.pytorch.callbacks.ModelCheckpoint(
            ".", "last", every_n_train_steps=in_epoch, enable_version_counter=False
        )
    ],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Module(), parts.loader(splits_ranks=False), ckpt_path="last.ckpt" if parts.is_resumed else None)
