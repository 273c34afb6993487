"""Making an optimizer: from its arguments, from a config, or in place of a stock one."""
