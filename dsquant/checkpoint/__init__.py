"""Checkpoints' files, read without the engine that wrote them."""
