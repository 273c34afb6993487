"""FP-Quant: linear layers whose weights and activations are rotated and rounded to FP4."""
