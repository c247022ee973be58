import dmlcloud
import job
import torch
from torch.nn.functional import mse_loss


class Regression(dmlcloud.Stage):
    def pre_stage(self):
        self.model, self.batches, self.folder = job.network().to(self.device), job.loader(), job.temporary_folder()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=self.config.learning_rate)

    def run_epoch(self):
        for x, y in self.batches:
            self.optimizer.zero_grad()
            loss = mse_loss(self.model(x.to(self.device)), y.to(self.device))
            loss.backward()
            self.optimizer.step()
            self.log("train/worst_loss", loss, reduction="max")

    def post_epoch(self):
        torch.save(self.model.state_dict(), self.folder / "model.pt")


pipeline = dmlcloud.Pipeline({"learning_rate": 0.01}, name="regression")
pipeline.append(Regression(epochs=job.EPOCHS))
pipeline.run()
