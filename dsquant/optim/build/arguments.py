"""The keywords that every optimizer takes, under our names and under other libraries'."""

from collections.abc import Mapping
from typing import Any

from dsquant import config
from dsquant.errors import ConfigError
from dsquant.formats.state import BLOCK_SIZES

Arguments = Mapping[str, Any]

_SYNONYMS = {"optim_bits": "bits", "is_paged": "paged"}
_OF_GROUPS = ("seed", "maximize", "master_bits")
# Other libraries' arguments that work with one value only: that value, and why.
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
# Signatures' defaults that yield to a synonym, and to what the class's name implies.
_UNSTATED = {"bits": DEFAULT_BITS, "master_bits": 16, "seed": 0, "maximize": False, "paged": None}
_UNSTATED |= {"gradient_release": False, "min_8bit_size": config.SMALLEST_QUANTIZED}


def resolve(
    name: str, named: Arguments, others: Arguments, implied: Arguments, default_bits: int
) -> tuple[dict[str, Any], config.OptimizerOptions]:
    """The groups' defaults and the whole optimizer's options, from a constructor's arguments.

    Args:
        name: The optimizer's, for errors.
        named: The arguments in its signature, or all of its `locals()`.
        others: The keywords that its signature does not name.
        implied, default_bits: What its class always has, and its bits if nothing gives any.
    """
    values = {
        key: value
        for key, value in named.items()
        if key not in ("self", "params") and not key.startswith("__") and value is not others
    }
    for key in others.keys() - KEYWORDS:
        raise config.unknown_name("argument", key, {*values, *KEYWORDS} - {key}, name)
    values |= others
    for key in values.keys() & _UNSTATED:
        if values[key] is _UNSTATED[key]:
            del values[key]
    for key in WITHOUT_EFFECT:
        if (value := values.pop(key, None)) not in (None, True, False):
            raise ConfigError(f"{name}: {key}={value!r} should be True, False or None")
    for theirs, ours in _SYNONYMS.items():
        if theirs in values and values.setdefault(ours, values[theirs]) != values.pop(theirs):
            raise ConfigError(f"{name}: {ours} and {theirs} disagree; give one of them")
    for key, value in implied.items():
        if values.setdefault(key, value) != value:
            raise ConfigError(f"{name} has {key}={value}, not {values[key]!r}; leave that out")
    values = {"bits": default_bits, "seed": 0, "maximize": False} | values
    block = BLOCK_SIZES.get(values["bits"]) if isinstance(values["bits"], int) else None
    for key, (only, why) in {**_FIXED, "block_size": (block, "it follows from the bits")}.items():
        if (value := values.pop(key, only)) != only:
            raise ConfigError(f"{name}: {key}={value!r} is not supported, only {only}: {why}")
    whole = {key: values.pop(key) for key in values.keys() & OF_THE_OPTIMIZER}
    # A distributed checkpoint refuses groups with keys that it lacks, so omit what is off.
    for key, off in {"master_bits": 16, "amsgrad": False}.items():
        if values.get(key) == off:
            del values[key]
    return values, config.parse(config.OptimizerOptions, whole, name)
