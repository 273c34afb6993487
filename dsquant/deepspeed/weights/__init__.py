"""Quantized weights inside a DeepSpeed engine."""
