"""Saving and loading an engine's checkpoints."""
