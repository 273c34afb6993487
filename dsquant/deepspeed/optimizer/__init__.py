"""dsquant's optimizers inside a DeepSpeed engine."""
