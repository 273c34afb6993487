"""Making DeepSpeed and Hugging Face's libraries treat the device as they treat CUDA's."""

import os
import sys
import types

import torch
import wrapt

from tests.simulated_gpu import BACKEND, NAME, runtime


def install():
    assert "deepspeed" not in sys.modules, "DeepSpeed has chosen its accelerator already"
    wrapt.register_post_import_hook(
        _deepspeed_accelerator, "deepspeed.accelerator.real_accelerator"
    )
    wrapt.register_post_import_hook(_deepspeed_group, "deepspeed.comm.torch")
    wrapt.register_post_import_hook(
        _sharded_tensors, "torch.distributed._shard.sharded_tensor._ops.tensor_ops"
    )
    wrapt.register_post_import_hook(_accelerate, "accelerate.state")
    wrapt.register_post_import_hook(_transformers, "transformers.training_args")
    wrapt.register_post_import_hook(_safetensors, "safetensors.torch")


def _deepspeed_accelerator(real_accelerator):
    from deepspeed.accelerator import cuda_accelerator
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class Accelerator(cuda_accelerator.CUDA_Accelerator):
        def __init__(self):
            self._name, self._communication_backend_name = NAME, BACKEND
            self._compile_backend = "eager"

        def device_name(self, device_index=None):
            return NAME if device_index is None else f"{NAME}:{device_index}"

        def current_device_name(self):
            return self.device_name(self.current_device())

        def device(self, device_index=None):
            return torch.device(self.device_name(device_index))

        def on_accelerator(self, tensor):
            return tensor.device.type == NAME

        def is_triton_supported(self):
            return False

        # The same builds as on CPU ranks, so that async_io is compiled once.
        get_op_builder = CPU_Accelerator.get_op_builder
        create_op_builder = CPU_Accelerator.create_op_builder
        op_builder_dir = CPU_Accelerator.op_builder_dir

    def tensor(*args, device, **kwargs):
        return torch.tensor(*args, device=NAME, **kwargs)

    # The inherited methods find this device under the name of torch.cuda.
    cuda_accelerator.torch = types.SimpleNamespace(
        **vars(torch) | {"cuda": runtime, "tensor": tensor}
    )
    real_accelerator.ds_accelerator = Accelerator()


def _deepspeed_group(module):
    """For "cuda" alone, DeepSpeed binds the group that it starts to the rank's device."""

    def start(original, backend, args, kwargs):
        starts = not torch.distributed.is_initialized()
        original(*args, **kwargs)
        if starts and torch.distributed.get_world_size() > 1:
            own = torch.device(NAME, int(os.environ["LOCAL_RANK"]))
            torch.distributed.group.WORLD.bound_device_id = own

    wrapt.wrap_function_wrapper(module, "TorchBackend.init_process_group", start)


def _sharded_tensors(module):
    """A ShardedTensor with no rows on this rank asks torch.cuda for its device."""
    module.torch = types.SimpleNamespace(**vars(torch) | {"cuda": runtime})


def _accelerate(module):
    """Its kinds of device are a closed list."""
    kinds, state = module.DistributedType, module.PartialState

    def prepare_backend(self, cpu=False, sagemaker_dp=False, backend=None):
        return (BACKEND, kinds.MULTI_GPU) if "LOCAL_RANK" in os.environ else (None, kinds.NO)

    def set_device(self):
        if self.device is None:
            self.device = torch.device(NAME, self.local_process_index)
            runtime.set_device(self.device)

    state._prepare_backend, state.set_device = prepare_backend, set_device
    state.default_device = torch.device(NAME)


def _transformers(training_args):
    training_args.is_torch_bf16_gpu_available = runtime.is_bf16_supported


def _safetensors(module):
    """Its kinds of device are a closed list too."""
    load_file = module.load_file

    def load_to(filename, device="cpu", **options):
        return {name: tensor.to(device) for name, tensor in load_file(filename, **options).items()}

    module.load_file = load_to
