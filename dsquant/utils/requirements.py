"""Libraries that only some features need."""

import importlib
from typing import Any

from packaging.version import Version

from dsquant.errors import UnsupportedError


def require(library: str, feature: str, oldest: str | None = None) -> Any:
    """Import `library`, or refuse `feature` with the command that installs it."""
    cure = f"Run: pip install '{library}{f'>={oldest}' if oldest else ''}'"
    try:
        module = importlib.import_module(library)
    except ModuleNotFoundError as error:
        if error.name != library:
            raise
        raise UnsupportedError(f"{feature} needs {library}. {cure}") from None
    if oldest and Version(module.__version__).release < Version(oldest).release:
        raise UnsupportedError(
            f"{feature} needs {library} {oldest} or later, not {module.__version__}. {cure}"
        )
    return module
