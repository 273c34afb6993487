"""The examples, on the engines that accelerate would give a GPU. This runs inside the ranks."""

import contextlib
import os
import runpy
from unittest import mock

import torch

from tests.support import ROOT

FSDP2 = {"FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}


@contextlib.contextmanager
def started(bits=None, **environment):
    """As `dsquant.run --bits` starts a script. All that it leaves behind is undone afterwards."""
    import accelerate
    from accelerate.state import AcceleratorState, GradientState
    from accelerate.utils.deepspeed import HfDeepSpeedConfig
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    from dsquant.deepspeed import compat
    from dsquant.hf.accelerator import quantize_every_optimizer

    compat.skip_shared_memory_op()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environment))
        if bits:
            owners = {"prepare_optimizer": accelerate.Accelerator, "__init__": HfDeepSpeedConfig}
            for name, owner in owners.items():
                stack.enter_context(mock.patch.object(owner, name, vars(owner)[name]))
            quantize_every_optimizer(accelerate, bits)
        stack.callback(unset_hf_deepspeed_config)
        stack.callback(GradientState._reset_state)
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        yield


@contextlib.contextmanager
def launched(bits=None, **environment):
    """Without a GPU, accelerate would run DDP for FSDP, and assume one rank under DeepSpeed."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    original = AcceleratorState.__init__

    def start(state, *args, fsdp_plugin=None, **kwargs):
        original(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    gloo = ("gloo", DistributedType.MULTI_CPU)
    with (
        started(bits, **environment, ACCELERATE_TORCH_DEVICE="cpu"),
        mock.patch.object(PartialState, "_prepare_backend", return_value=gloo),
        mock.patch.object(AcceleratorState, "__init__", start),
    ):
        yield


def example(name, *arguments):
    main = runpy.run_path(str(ROOT / "examples" / name))["main"]
    return main([str(argument) for argument in arguments])


def run_trainer(folder, *flags, bits=None, **environment):
    common = ["--output_dir", folder, "--max_steps", 4, "--save_steps", 2, "--logging_steps", 1]
    common += [
        "--per_device_train_batch_size",
        2,
        "--disable_tqdm=yes",
        "--dataloader_pin_memory=no",
    ]
    with launched(bits, **environment):
        return example("with_trainer.py", *common, *flags)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def innermost(optimizer):
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def local_weights(model):
    def local(param):
        param = getattr(param, "ds_tensor", param)
        return param.to_local() if hasattr(param, "to_local") else param

    return [local(param).detach().clone() for param in model.parameters()]


def is_sharded(model, version):
    fsdp = torch.distributed.fsdp
    return isinstance(model, fsdp.FSDPModule if version == 2 else fsdp.FullyShardedDataParallel)
