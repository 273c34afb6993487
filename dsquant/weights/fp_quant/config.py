"""FP-Quant's settings, with the fields and the defaults of transformers."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, Self

from dsquant.config import refuse_near_miss, require_known, unknown_name
from dsquant.errors import ConfigError
from dsquant.formats.minifloats import (
    ABS_MAX_GLOBAL_SCALE,
    MXFP4_ABS_MAX,
    MXFP4_QUEST,
    MXFP4_UNFLOORED,
    NVFP4,
    ROTATION_SIZES,
    ROTATIONS,
    BlockCodec,
)

METHOD = "fp_quant"  # the `quant_method` of a checkpoint's `quantization_config`
_WHERE = "FPQuantConfig"
_CHOICES: dict[str, tuple[object, ...]] = {
    "forward_dtype": ("nvfp4", "mxfp4"),
    "forward_method": ("abs_max", "quest"),
    "backward_dtype": ("bf16", "mxfp8", "mxfp4"),
    "store_master_weights": (False, True),
    "hadamard_group_size": ROTATION_SIZES,
    "pseudoquantization": (False, True),
    "transform_init": ROTATIONS,
}


@dataclasses.dataclass(frozen=True)
class FPQuantConfig:
    """How an `FPQuantLinear` stores its weight and rounds its operands.

    Args:
        forward_dtype: "nvfp4" or "mxfp4", for the weight and the input.
        forward_method: "abs_max", or for MXFP4 "quest", which clips and suits training.
        backward_dtype: "bf16" rounds no gradient. "mxfp8" and "mxfp4" go with MXFP4.
        store_master_weights: keep a float weight to train, and round it in each forward pass.
        hadamard_group_size: 16 (NVFP4's default), 32 (MXFP4's), 64 or 128.
        pseudoquantization: follow FP-Quant's emulation, which stores rounded weights as floats.
        transform_init: the rotation: "hadamard", "identity" or "gsr".
        modules_to_not_convert: endings of the names of layers to leave; ["lm_head"] by default.
    """

    forward_dtype: str = "nvfp4"
    forward_method: str = "abs_max"
    backward_dtype: str = "bf16"
    store_master_weights: bool = False
    hadamard_group_size: int = None  # type: ignore[assignment]
    pseudoquantization: bool = False
    transform_init: str = "hadamard"
    modules_to_not_convert: Sequence[str] = dataclasses.field(default=None, hash=False)  # type: ignore[arg-type]

    def __new__(cls, *_: Any, **fields: Any) -> Self:
        for name in fields.keys() - cls.__dataclass_fields__.keys():
            raise unknown_name("field", name, cls.__dataclass_fields__, _WHERE)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        kept = ["lm_head"] if self.modules_to_not_convert is None else self.modules_to_not_convert
        if not isinstance(kept, list | tuple) or not all(isinstance(end, str) for end in kept):
            raise self._error("modules_to_not_convert", "should be a list of names")
        object.__setattr__(self, "modules_to_not_convert", list(kept))
        if self.hadamard_group_size is None:
            object.__setattr__(self, "hadamard_group_size", self.codec.block)
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if type(value) is not type(choices[0]) or value not in choices:
                raise self._error(name, f"should be one of {', '.join(map(repr, choices))}")
        self._check_combination()

    def _check_combination(self) -> None:
        if self.forward_dtype == "nvfp4":
            for name in ("forward_method", "backward_dtype"):
                if getattr(self, name) != _CHOICES[name][0]:
                    raise self._error(name, "needs forward_dtype='mxfp4'")
        elif self.hadamard_group_size == 16:
            raise self._error("hadamard_group_size", "needs forward_dtype='nvfp4'")
        if self.backward_dtype != "bf16" and self.pseudoquantization:
            raise self._error("backward_dtype", "needs pseudoquantization=False")
        if self.backward_dtype == "mxfp4":
            if not self.store_master_weights:
                raise self._error("backward_dtype", "needs store_master_weights=True")
            if self.hadamard_group_size != 32:
                raise self._error("backward_dtype", "needs hadamard_group_size=32")

    def _error(self, name: str, problem: str) -> ConfigError:
        return ConfigError(f"{_WHERE}: {name}={getattr(self, name)!r}: {problem}")

    @classmethod
    def from_dict(cls, config: Any) -> Self:
        """From a dict, such as a checkpoint's, or the object of transformers or of fp_quant."""
        if isinstance(config, cls):
            return config
        given = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
        if not isinstance(config, Mapping) and "forward_dtype" not in given:
            raise ConfigError(f"expected an FPQuantConfig or its dict, not {config!r}")
        given = {key: _plain(value) for key, value in given.items()}
        is_stored = "quant_method" in given
        if (method := given.pop("quant_method", METHOD)) != METHOD:
            raise ConfigError(f"{_WHERE}: quant_method={method!r}: should be {METHOD!r}")
        known = cls.__dataclass_fields__
        if not is_stored:  # transformers lets a checkpoint carry keys of other tools
            require_known(given, known, _WHERE, "field")
        for key in given:
            refuse_near_miss(key, known, _WHERE)
        return cls(**{key: value for key, value in given.items() if key in known})

    def to_dict(self) -> dict[str, Any]:
        """The `quantization_config` of a checkpoint."""
        return {"quant_method": METHOD, **dataclasses.asdict(self)}

    def rounds_unlike(self, other: "FPQuantConfig") -> str | None:
        """The first field that would give `other` another rotation or other global scales."""
        fields = ("forward_dtype", "forward_method", "hadamard_group_size", "transform_init")
        return next((name for name in fields if getattr(self, name) != getattr(other, name)), None)

    @property
    def codec(self) -> BlockCodec:
        """FP-Quant's emulation breaks ties toward zero, and its real kernels to even."""
        codec = NVFP4
        if self.forward_method == "quest":
            codec = MXFP4_QUEST
        elif self.forward_dtype == "mxfp4":
            emulates = self.pseudoquantization
            codec = MXFP4_UNFLOORED if emulates else MXFP4_ABS_MAX
        return codec._replace(ties_to_even=not self.pseudoquantization)

    @property
    def global_scale(self) -> float:
        """Fixed for MXFP4. For NVFP4, what it is until calibrated."""
        return 1.0 if self.forward_method == "quest" else ABS_MAX_GLOBAL_SCALE

    @property
    def weight_keys(self) -> tuple[str, ...]:
        """What a checkpoint stores a layer's weight as."""
        if self.store_master_weights:
            return ("weight",)
        return ("dqweight",) if self.pseudoquantization else ("qweight", "scales")

    @property
    def parameter_name(self) -> str:
        """What a layer holds its weight as."""
        return "weight" if self.packed else self.weight_keys[0]

    @property
    def packed(self) -> bool:
        return not (self.store_master_weights or self.pseudoquantization)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, enum.Enum) else value
