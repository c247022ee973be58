import job
import lightning
import torch
from torch.nn.functional import mse_loss


class Regression(lightning.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.save_hyperparameters()
        self.network = job.network()

    def training_step(self, batch):
        return mse_loss(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", mse_loss(self.network(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.learning_rate)


trainer = lightning.Trainer(max_epochs=job.EPOCHS, default_root_dir=job.temporary_folder(), logger=False, devices=1)
trainer.fit(Regression(learning_rate=0.01), job.loader(), job.loader(32))
