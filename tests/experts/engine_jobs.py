"""LoRA over a saved mixture, under an engine and in one process. This runs inside the ranks."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as sharded

import dsquant
from tests.engines import zero_weight_jobs
from tests.experts.support import TOKENS, with_lora
from tests.support import deepspeed_has

LR = 0.05


def device():
    if not torch.accelerator.current_accelerator() or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device(torch.accelerator.current_accelerator().type, dist.get_rank())


class Job:
    """In one process, on the batches of all the ranks. `routes` gives (step, rank) its experts."""

    def __init__(self, folder, routes=None, **loading):
        base = dsquant.load_model(folder, dtype=torch.float32, **loading)
        base.config.use_cache, self.routes, self.chosen = False, routes, None
        base.gradient_checkpointing_enable({"use_reentrant": not deepspeed_has("0.19.6")})
        for layer in base.model.layers:
            layer.mlp.experts.register_forward_pre_hook(self._reroute)
        self.model = with_lora(base).train()
        self.start()

    def _reroute(self, experts, args):
        if self.chosen:
            return args[0], args[1].new_tensor(self.chosen).expand_as(args[1]), args[2]

    def start(self):
        self.model.to(device())
        trained = [param for param in self.model.parameters() if param.requires_grad]
        self.optimizer = dsquant.SGD(trained, LR, momentum=0.9, bits=32)

    def loss(self, step, rank):
        self.chosen = self.routes and self.routes[(step + rank) % len(self.routes)]
        tokens = ((TOKENS + step + 5 * rank) % 32).to(device())
        return self.model(tokens, labels=tokens).loss

    def step(self, step):
        losses = []
        for rank in range(dist.get_world_size()):
            losses.append(self.loss(step, rank))
            (losses[-1] / dist.get_world_size()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return losses[dist.get_rank()].item()


class Fsdp2(Job):
    def start(self):
        mesh = dist.init_device_mesh(device().type, (dist.get_world_size(),))
        for module in (*self.model.base_model.model.model.layers, self.model):
            fsdp.fully_shard(module, mesh=mesh)
        super().start()

    def step(self, step):
        (loss := self.loss(step, dist.get_rank())).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def _state(self):
        model, optimizer = sharded.get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder):
        dcp.save(self._state(), checkpoint_id=folder)

    def load(self, folder):
        dcp.load(state := self._state(), checkpoint_id=folder)
        loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        sharded.set_state_dict(self.model, self.optimizer, **loaded)


class Zero3(Job):
    def __init__(self, folder, routes=None, offload=None, **loading):
        import dsquant.deepspeed

        zero_weight_jobs.set_up()
        self.config = zero_weight_jobs.make_config(dtype="fp32", offload=offload, trains=True)
        settings = {"lr": LR, "momentum": 0.9, "bits": 32}
        self.config["optimizer"] = {"type": "DSQuantSGD", "params": settings}
        super().__init__(
            folder, routes, place=dsquant.deepspeed.Partitioner(self.config), **loading
        )

    def start(self):
        self.model = zero_weight_jobs.start(self.model, self.config)
        self.save, self.load = self.model.save_checkpoint, self.model.load_checkpoint

    def step(self, step):
        self.model.backward(loss := self.loss(step, dist.get_rank()))
        self.model.step()
        return loss.item()


def trains_as_in_one_process(
    kind, folder, routes=None, steps=2, resumes=False, nvme=False, **loading
):
    def started(number):
        offload = {"offload": folder / f"nvme-{number}"} if nvme else {}
        return kind(folder, routes, **offload, **loading)

    alone, job, losses = Job(folder, routes, **loading), started(0), []
    before = alone.loss(steps - 1, dist.get_rank()).item()
    for step in range(steps):
        losses.append(job.step(step))
        if resumes and step == 1:
            job.save(folder / "checkpoint")
    torch.testing.assert_close(losses, list(map(alone.step, range(steps))), rtol=0, atol=2e-5)
    assert abs(losses[-1] - before) > 2e-4  # so that a lost gradient shows
    if nvme:
        stack = job.model.module.base_model.model.model.layers[0].mlp.experts.get_base_layer()
        assert dict(stack.named_parameters())["down_proj"].ds_tensor.final_location == "nvme"
    if resumes:
        job = started(1)
        job.load(folder / "checkpoint")
        assert list(map(job.step, range(2, steps))) == losses[2:]
