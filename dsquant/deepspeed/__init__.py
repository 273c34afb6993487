"""Importing this teaches `deepspeed.initialize` the dsquant optimizers."""

from dsquant.deepspeed import hooks

hooks.install()
