"""Modules that watch tensors and choose their quantization ranges. See `dsquant.observers`."""
