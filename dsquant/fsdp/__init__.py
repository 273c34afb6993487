"""What FSDP1, FSDP2 and DTensor ask of state and weights. `import dsquant` switches it all on."""

from dsquant.fsdp import weight_buffers  # noqa: F401  (it wraps functions of PyTorch's)
