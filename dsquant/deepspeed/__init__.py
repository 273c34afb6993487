"""Importing this teaches `deepspeed.initialize` the dsquant optimizers."""

from dsquant.deepspeed import block, hooks

hooks.install()
block.install()
