"""Finds the micro-batch and accumulation for a LightningModule, then trains with them."""

import lightning
import memfit
import torch
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.features = torch.nn.Sequential(
            torch.nn.Conv2d(3, 256, 3), torch.nn.BatchNorm2d(256), torch.nn.ReLU()
        )
        self.head = torch.nn.Linear(256, 10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.head(self.features(images).mean((2, 3))), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


data = TensorDataset(torch.rand(512, 3, 64, 64), torch.randint(10, (512,)))
module = Classifier().cuda()
optimizer = module.configure_optimizers()


def step(batch_size: int) -> None:
    module.training_step([column.cuda() for column in data[:batch_size]]).backward()
    optimizer.step()
    optimizer.zero_grad()


plan = memfit.find_batch_size(step, restore=[module, optimizer], effective_batch_size=256)

trainer = lightning.Trainer(
    devices=1,
    max_epochs=2,
    accumulate_grad_batches=plan.accumulation_steps,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(module, DataLoader(data, plan.batch_size))
print(f"trained with batch size {plan.batch_size}")
