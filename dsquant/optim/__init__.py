"""The optimizers. Each class that is imported here also has a "DSQuant" name in configs."""

import wrapt

from dsquant.optim.adam import Adam, AdamW  # noqa: F401
from dsquant.optim.ademamix import AdEMAMix  # noqa: F401
from dsquant.optim.aliases import *  # noqa: F403
from dsquant.optim.lion import Lion  # noqa: F401
from dsquant.optim.muon import Muon  # noqa: F401
from dsquant.optim.sgd import SGD  # noqa: F401

__all__ = [name for name, value in globals().items() if isinstance(value, type)]

_DCP = "torch.distributed.checkpoint"
wrapt.register_post_import_hook(f"{__name__}.state.dcp_loading:install", _DCP)
wrapt.register_post_import_hook(f"{__name__}.state.full_loading:install", f"{_DCP}.state_dict")
