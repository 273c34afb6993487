"""Importing this teaches `deepspeed.initialize` the dsquant optimizers and weights."""

from dsquant.deepspeed import block, hooks
from dsquant.deepspeed.internals import swappers

hooks.install()
block.install()
swappers.install()
