"""The errors that dsquant raises on purpose."""


class DSQuantError(Exception):
    """Base of every error that the library raises on purpose."""


class ConfigError(DSQuantError, ValueError):
    """A setting, an argument or an input file is wrong."""


class CheckpointError(DSQuantError, ValueError):
    """Stored state does not fit what it is being loaded into."""


class UnsupportedError(DSQuantError, RuntimeError):
    """The request is valid elsewhere, but dsquant cannot honour it."""


class SwapError(DSQuantError, OSError):
    """A file that holds offloaded tensors cannot be read or written in full."""


class WidthError(ConfigError):
    """A weight's shape does not divide into its format's groups."""
