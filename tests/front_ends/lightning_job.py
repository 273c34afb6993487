"""Four steps under Lightning on two ranks: OUTPUT [CHECKPOINT]."""

import sys

import lightning
import torch

import dsquant


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 64)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return dsquant.AdamW(self.parameters(), lr=1e-2, bits=8)


if __name__ == "__main__":
    lightning.seed_everything(0)
    data = torch.utils.data.DataLoader(torch.randn(8, 256), batch_size=2)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(sys.argv[1], "{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=saver, logger=False
    )
    trainer.fit(Model(), data, ckpt_path=sys.argv[2] if sys.argv[2:] else None)
