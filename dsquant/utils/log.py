"""The library's logger, named "dsquant"."""

import logging

_logger = logging.getLogger("dsquant")


def announce(message: str) -> None:
    """Log at INFO, visibly unless the program has set this logger's level itself."""
    if _logger.level == logging.NOTSET:
        _logger.setLevel(logging.INFO)
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
    _logger.info("dsquant: %s", message)
