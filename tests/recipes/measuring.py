"""The bytes that a real engine holds: live storages and swap files. This runs inside the ranks.

Weights and state are the storages that the model and the optimizer point to. Every other storage
that is alive counts as gradients, so nothing goes unseen. Only the buckets are set aside.
"""

import gc
from pathlib import Path
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsquant.cli.train import engines
from tests.recipes.commands import train_in_rank


def storages(values):
    """Each distinct storage's bytes, by a weak reference to it."""
    found = {}
    for value in values:
        if not issubclass(type(value), torch.Tensor) or value.is_meta:
            continue
        if hasattr(value, "__tensor_flatten__"):
            found |= storages(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif value.layout == torch.strided:
            found[StorageWeakRef(value.untyped_storage())] = value.untyped_storage().nbytes()
    return found


def live_storages():
    tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    # Asking a view whether it is a leaf can raise, if its base has been changed.
    leaves = (t for t in tensors if not t._is_view() and t.is_leaf)
    return storages(tensors) | storages(t.grad for t in leaves)


class Peak(TorchDispatchMode):
    """The most that is alive at once, after any operator, apart from the `known` storages."""

    def __init__(self, others, known):
        super().__init__()
        self.others, self.known = others, known
        self.peak = self.now()

    def now(self):
        self.others = {ref: size for ref, size in self.others.items() if not ref.expired()}
        return sum(self.others.values())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for ref, size in storages(tree_leaves(result)).items():
            if ref not in self.known and ref not in self.others:
                self.others[ref] = size
                self.peak = max(self.peak, self.now())
        return result


class Meter:
    """Stands between `dsquant train` and its trainer, and measures the second step."""

    def __init__(self, nvme):
        self.nvme, self.steps, self.bytes = Path(nvme), 0, {}

    def watch(self, trainer):
        self.trainer, step = trainer, trainer.step
        self.zero = getattr(trainer.model, "optimizer", None)

        def measured_step(loss_of):
            self.steps += 1
            return self.measure(step, loss_of) if self.steps == 2 else step(loss_of)

        trainer.step = measured_step
        return trainer

    def weights(self):
        params = list(self.trainer.model.parameters())
        partitions = [getattr(param, "ds_tensor", None) for param in params]
        staged = getattr(self.zero, "param_buffer_of_bit16_for_cpu_offload_groups", [])
        return storages([*params, *partitions, *self.trainer.optimizer.state, *staged])

    def state(self):
        return storages(tree_leaves(list(self.trainer.optimizer.state.values())))

    def swap_buffers(self):
        buffers = []
        if swapper := getattr(self.zero, "optimizer_swapper", None):
            buffers += [*swapper.swap_buffer_manager.all_buffers, *swapper.states._locked.values()]
            buffers.append(swapper._gradient)
        for param in self.trainer.model.parameters():
            if swapper := getattr(param, "nvme_swapper", None):
                buffers += [swapper.buffers, getattr(swapper, "partitioned_swap_buffer", None)]
        return storages(buffers)

    def buckets(self):
        buckets = getattr(self.zero, "ipg_buckets", {}).values()
        return storages(tree_leaves([bucket.buffer for bucket in buckets]))

    def peak(self):
        known = self.weights() | self.state() | self.swap_buffers() | self.buckets()
        known |= storages(self.trainer.model.buffers())
        # gloo's threads hold what they last sent until they get the GIL, which a barrier frees.
        torch.distributed.barrier()
        others = {ref: size for ref, size in live_storages().items() if ref not in known}
        torch.distributed.barrier()
        return Peak(others, known)

    def measure(self, step, loss_of):
        """Gradients are read between two backward passes, and as each update begins."""
        gc.collect()
        buffers = self.swap_buffers()
        weights = {ref: size for ref, size in self.weights().items() if ref not in buffers}
        memory = {"weights": weights, "state": self.state(), "buffers": buffers}
        memory = {kind: sum(found.values()) for kind, found in memory.items()}
        stepper, readings, peaks = self.zero or self.trainer.optimizer, [], []
        update = stepper.step

        def watched_loss(micro_step):
            readings.append(self.peak().now() if micro_step else 0)
            return loss_of(micro_step)

        def watched_update():
            def read(*_):
                readings.append(mode.now())
                peaks.append(mode.peak)

            with self.peak() as mode, self.trainer.optimizer.register_step_pre_hook(read):
                update()
            if not self.zero:  # under ZeRO, AdamW's group begins after Muon's has ended
                peaks.append(mode.peak)

        with mock.patch.object(stepper, "step", watched_update):
            applied = step(watched_loss)
        memory |= {"gradients": max(readings), "peak": max(*peaks, *readings)}
        self.bytes = {"memory": memory, "disk": self.files()}
        return applied

    def files(self):
        """Those of all ranks."""
        torch.distributed.barrier()
        found = dict.fromkeys(("weights", "gradients", "state"), 0)
        for path in self.nvme.rglob("*.swp"):
            kind = "gradients" if "gradient" in path.name else "weights"
            found["state" if "state" in path.name else kind] += path.stat().st_size
        torch.distributed.barrier()
        return found


class WholeStepMeter(Meter):
    """The most that all tensors together take, at any moment of the step."""

    def measure(self, step, loss_of):
        gc.collect()
        torch.distributed.barrier()
        with WholePeak(live_storages(), {}) as mode:
            applied = step(loss_of)
        self.bytes = mode.peak
        return applied


class WholePeak(Peak):
    """FSDP2 frees a gathered weight by resizing its storage, so sizes are read each time."""

    def now(self):
        held = (torch.UntypedStorage._new_with_weak_ptr(ref.cdata) for ref in self.others)
        alive = [storage for storage in held if storage is not None]
        self.others = {ref: size for ref, size in self.others.items() if not ref.expired()}
        return sum(storage.nbytes() for storage in alive)


def measure_training(nvme, *arguments, kind=Meter):
    meter, choose = kind(nvme), engines.choose

    def watched_choice(options):
        engine = choose(options)
        return engine._replace(trainer=lambda model: meter.watch(engine.trainer(model)))

    gc.freeze()  # hides the objects of earlier jobs from the meter
    try:
        with mock.patch.object(engines, "choose", watched_choice):
            assert train_in_rank(*arguments, "--steps", 2) is None
    finally:
        gc.unfreeze()
    return meter.bytes
