"""What the stored bytes mean. The arithmetic on them is in `kernels`."""
