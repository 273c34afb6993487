"""Reading and checking a DeepSpeed config."""
