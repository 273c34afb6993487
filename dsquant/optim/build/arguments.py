"""The keywords that every optimizer takes, under our names and under the peers'."""

from collections.abc import Mapping
from typing import Any

from dsquant import config
from dsquant.errors import ConfigError
from dsquant.formats.state import BLOCK_SIZES

_SYNONYMS = {"optim_bits": "bits", "is_paged": "paged"}
_OF_GROUPS = ("seed", "maximize", "master_bits")
# The peers' arguments that are honoured at one value alone.
_FIXED = {
    "differentiable": (False, "autograd cannot follow the rounding of the state"),
    "args": (None, "give settings per parameter group instead"),
    "percentile_clipping": (100, "clip with torch.nn.utils.clip_grad_norm_ instead"),
    "block_wise": (True, "state is always quantized in blocks"),
    "bf16_stochastic_round": (True, "16-bit weights are rounded stochastically, or by master_bits"),
}
# These choose among PyTorch's implementations of one update. Ours is always fused.
WITHOUT_EFFECT = ("foreach", "fused", "capturable")
OF_THE_OPTIMIZER = {*config.OptimizerOptions.model_fields, *_SYNONYMS}
KEYWORDS = {*OF_THE_OPTIMIZER, *_OF_GROUPS, *_FIXED, *WITHOUT_EFFECT, "block_size"}
NOT_OF_GROUPS = KEYWORDS - {*_OF_GROUPS, *WITHOUT_EFFECT, "differentiable"}


class _Unstated(int):
    """Tells a signature's default from the same number given by the caller."""


DEFAULT_BITS = _Unstated(8)


def without_idle_keys(group: Mapping[str, Any]) -> dict[str, Any]:
    """A distributed checkpoint loads only into groups without further keys, so the later settings
    are left out while they do nothing."""
    idle = {"master_bits": 16, "amsgrad": False}
    return {key: value for key, value in group.items() if key not in idle or value != idle[key]}


def resolve(
    name: str,
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    implied: Mapping[str, Any],
    default_bits: int,
) -> tuple[dict[str, Any], config.OptimizerOptions]:
    """The groups' defaults and the whole optimizer's options. The class's name gives `implied`."""
    for key in given.keys() - KEYWORDS:
        raise config.unknown_name("argument", key, {*settings, *KEYWORDS} - {key}, name)
    values = {"seed": 0, "maximize": False, **settings, **given}
    for key in WITHOUT_EFFECT:
        if (value := values.pop(key, None)) not in (None, True, False):
            raise ConfigError(f"{name}: {key}={value!r} should be True, False or None")
    if values["bits"] is DEFAULT_BITS:
        del values["bits"]
    for theirs, ours in _SYNONYMS.items():
        if theirs in values and values.setdefault(ours, values[theirs]) != values.pop(theirs):
            raise ConfigError(f"{name}: {ours} and {theirs} disagree; give one of them")
    for key, value in implied.items():
        if values.setdefault(key, value) != value:
            raise ConfigError(f"{name} has {key}={value}, not {values[key]!r}; leave that out")
    values.setdefault("bits", default_bits)
    block = BLOCK_SIZES.get(values["bits"]) if isinstance(values["bits"], int) else None
    for key, (only, why) in {**_FIXED, "block_size": (block, "it follows from the bits")}.items():
        if (value := values.pop(key, only)) != only:
            raise ConfigError(f"{name}: {key}={value!r} is not supported, only {only}: {why}")
    whole = {key: values.pop(key) for key in values.keys() & OF_THE_OPTIMIZER}
    return without_idle_keys(values), config.parse(config.OptimizerOptions, whole, name)
