"""A GPU for machines that have none, so that tests take the engines' GPU branches.

After `install()`, the process has eight devices of type "simgpu", and `torch.accelerator`,
DeepSpeed and accelerate use them. Nothing undoes that, so only rank processes call it: those of
the `gpu_ranks` fixture, or `python -m tests.simulated_gpu SCRIPT ...` under a launcher.

These fail, as they do or may on CUDA:

- mixing host and device tensors or two devices, `.numpy()` on the device, pinning a device tensor
- reading memory that was freed, or was never written (it holds NaN)
- reading the target of a non-blocking download, or changing the source of a non-blocking upload,
  before waiting for it; two such copies of the same memory on streams that are not ordered
- a collective on the host, on another rank's device, or of a dtype that NCCL lacks

It does not show races between streams on device memory, a missing `record_stream`, or a host
pointer that is given to a kernel; nor anything of speed, or of CUDA's own arithmetic.
"""

import functools

NAME = "simgpu"
BACKEND = "simulated_nccl"


@functools.cache
def install():
    """Call this before deepspeed is imported."""
    from tests.simulated_gpu import device, engines, nccl

    device.install()
    nccl.install()
    engines.install()
