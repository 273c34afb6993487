"""Quantized state and weights in DeepSpeed's swappers."""
