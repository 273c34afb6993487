"""verl's engines need GPUs, so this steps the optimizer that they would build: OUTPUT."""

import sys

import torch
from verl.workers.config.optimizer import FSDPOptimizerConfig, build_optimizer

config = FSDPOptimizerConfig(
    lr=1e-2, optimizer_impl="dsquant", optimizer="AdamW", override_optimizer_config={"bits": 8}
)
model = torch.nn.Linear(256, 64)
optimizer = build_optimizer(model.parameters(), config)
for _ in range(4):
    model(torch.ones(256)).square().sum().backward()
    optimizer.step()
torch.save(optimizer.state_dict(), sys.argv[1])
