"""Its trainer needs GPUs, so this steps its optimizers' container: PAGE OUTPUT [FROM]."""

import re
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torchtitan.components.optim.optimizer import OptimizersContainer

page, output, *checkpoint = sys.argv[1:]
example = re.search(r"## torchtitan.*?```py\n(.*?)```", Path(page).read_text(), re.DOTALL)[1]
exec(example, names := {"__name__": __name__})
torch.manual_seed(0)
model = torch.nn.Linear(256, 64)
config = OptimizersContainer.Config(optimizers=[names["QuantizedAdamW"].Config(pattern=".*")])
state = {"model": model, "optimizers": config.build(model_parts=[model])}
if checkpoint:
    dcp.load(state, checkpoint_id=checkpoint[0])
for step in range(3 if checkpoint else 1, 5):
    model(torch.ones(256)).square().sum().backward()
    state["optimizers"].step()
    state["optimizers"].zero_grad()
    dcp.save(state, checkpoint_id=f"{output}/step-{step}")
torch.save(next(iter(state["optimizers"])).state_dict(), f"{output}/last.pt")
