"""Reading and validating settings."""

# ruff: noqa: F401
from dsquant.config.optimizers import (
    MUON_NEEDS_8_BITS,
    SMALLEST_QUANTIZED,
    AdamSettings,
    AdEMAMixSettings,
    GroupPatterns,
    LionSettings,
    MuonSettings,
    OptimizerOptions,
    OptimizerSettings,
    SGDSettings,
)
from dsquant.config.reading import read_config, without_auto
from dsquant.config.validation import (
    Beta,
    Bits,
    Integer,
    MasterBits,
    NonNegative,
    Real,
    Steps,
    WeightBits,
    matching,
    parse,
    refuse_near_miss,
    refuse_unknown_keys,
    require_known,
    unknown_name,
)
