"""The report must pick the checkpoint that the trainer itself has found best."""

import json

import pytest
from support.fake_record import command, report_of
from support.frameworks import needs

LIGHTNING = """
    import json, lightning as L, torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch, _):
            self.log("position", float(self.global_step + 1))
            return self.layer(batch).square().mean()
        def validation_step(self, batch, _):
            self.log("val_loss", [0.9, 0.4, 0.6, 0.7][self.current_epoch])
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)
    best = ModelCheckpoint("best", monitor="val_loss")
    often = ModelCheckpoint("often", every_n_train_steps=4, save_top_k=-1)
    data = torch.utils.data.DataLoader(torch.ones(5, 2))
    L.Trainer(max_epochs=4, callbacks=[often, best], enable_progress_bar=False, logger=False).fit(Model(), data, data)
    print(json.dumps(best.best_model_path))
"""
TRANSFORMERS = """
    import json, os, torch, transformers
    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (logits := super().forward(x)).square().mean(), "logits": logits}
    values, data = iter([0.9, 0.4, 0.6, 0.7]), [{"x": torch.ones(2), "labels": torch.ones(1)}] * 40
    arguments = transformers.TrainingArguments(
        os.path.abspath("out"), num_train_epochs=4, eval_strategy="epoch", save_strategy="epoch", save_total_limit=2,
        metric_for_best_model="error", greater_is_better=False, load_best_model_at_end=True, report_to=[], use_cpu=True,
    )
    trainer = transformers.Trainer(
        Model(2, 1), arguments, train_dataset=data, eval_dataset=data, compute_metrics=lambda _: {"error": next(values)}
    )
    trainer.train()
    print(json.dumps(trainer.state.best_model_checkpoint))
"""


@pytest.mark.parametrize(
    ("package", "script", "metric", "of_each_step"),
    [("lightning", LIGHTNING, "val_loss", "position"), ("transformers", TRANSFORMERS, "eval_error", "loss")],
    ids=["lightning", "transformers"],
)
def test_the_best_checkpoint_is_the_trainers_own(run_script, receiver, tmp_path, package, script, metric, of_each_step):
    needs(package)
    path = run_script(script, **receiver.variables).said
    assert report_of(tmp_path, "--metric", metric)["best_checkpoint"]["path"] == path
    rows = [json.loads(line) for line in command("export", "--jsonl", tmp_path)[0].splitlines()]
    values = {row["step"]: row["value"] for row in rows if row["name"] == metric}
    assert values == pytest.approx({5: 0.9, 10: 0.4, 15: 0.6, 20: 0.7})
    assert [row["step"] for row in rows if row["name"] == of_each_step] == list(range(1, 21))
