"""Layers whose frozen weights are quantized."""
