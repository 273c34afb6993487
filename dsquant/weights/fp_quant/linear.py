"""`FPQuantLinear`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.formats.fp4 import Fp4Packing
from dsquant.formats.packing import WEIGHT_DTYPES, Parts
from dsquant.kernels import fp4_weights, minifloats
from dsquant.kernels.rotations import rotate
from dsquant.tensors import QuantizedWeight
from dsquant.weights.flat_parameter import layout_of
from dsquant.weights.fp_quant import stored
from dsquant.weights.fp_quant.config import FPQuantConfig
from dsquant.weights.fp_quant.product import Held, Product
from dsquant.weights.fp_quant.stored import BUFFERS, GLOBAL_SCALES
from dsquant.weights.layers import packing_of, set_weight
from dsquant.weights.slots import Slot, is_sharded


class FPQuantLinear(stored.Layer):
    """A linear layer that rotates its input and its weight, and rounds both to FP4.

    `config` decides what it stores: a packed, frozen `weight`; with `pseudoquantization` the
    rounded floats, as `dqweight`; or with `store_master_weights` a float `weight` to train. Its
    state dict has FP-Quant's keys. Products run on decoded operands.

    Args:
        in_features, out_features, bias, device, dtype: as for `nn.Linear`.
        config: an `FPQuantConfig`, transformers' own, or a dict.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        config: Any = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        linear = nn.Linear(in_features, out_features, bias, device, dtype)
        self._adopt(linear, _checked(linear, config), {})

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        config: Any = None,
        *,
        weight_global_scale: float | None = None,
        act_global_scale: float | None = None,
    ) -> Self:
        """A new layer, which shares `linear`'s bias and, as a master, its weight.

        Args:
            linear: an `nn.Linear`, or an `FPQuantLinear` with master weights, whose rotation and
                global scales then carry over.
            config: an `FPQuantConfig`, transformers' own, or a dict.
            weight_global_scale: NVFP4's factor for the whole weight, in place of the default.
            act_global_scale: the same for the inputs.
        """
        config, given = _checked(linear, config), {}
        if isinstance(linear, FPQuantLinear) and not linear.config.rounds_unlike(config):
            given = {name: getattr(linear, name).clone() for name in BUFFERS}
        for name, scale in zip(GLOBAL_SCALES, (weight_global_scale, act_global_scale), strict=True):
            if scale is not None:
                try:
                    given[name] = stored.global_scale(name, torch.as_tensor(scale), config)
                except (CheckpointError, TypeError, RuntimeError) as error:
                    raise ConfigError(f"{name}={scale!r}: {error}") from None
        layer = cls.__new__(cls)
        layer._adopt(linear, config, given)
        return layer

    def _adopt(self, linear: nn.Linear, config: FPQuantConfig, given: dict[str, Tensor]) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.config, self.training, weight = config, linear.training, linear.weight
        for name, default in self._default_buffers(weight).items():
            self.register_buffer(name, given.get(name, default).to(default))
        self.register_parameter("weight", None)
        if config.store_master_weights:
            self.weight = weight
        else:
            rounded = stored.round_weight(weight, config, dict(self.named_buffers()))
            if config.packed:
                set_weight(Slot(self), rounded)
            else:
                self.dqweight = nn.Parameter(rounded, requires_grad=False)
        self.register_parameter("bias", linear.bias)

    def reset_parameters(self) -> None:
        """After `to_empty`, the buffers need their values too."""
        if not self.config.store_master_weights:
            raise UnsupportedError("only an FPQuantLinear with master weights can be initialized")
        super().reset_parameters()
        for name, default in self._default_buffers(self.weight).items():
            getattr(self, name).copy_(default)

    @torch._disable_dynamo  # each kernel would break the graph, and the pieces take long to trace
    def forward(self, input: Tensor) -> Tensor:
        device = self.forward_hadamard_matrix.device
        if input.shape[-1:] != (self.in_features,) or input.device != device:
            raise ConfigError(
                f"an FPQuantLinear of {self.in_features} inputs on {device} cannot take shape "
                f"{tuple(input.shape)} on {input.device}"
            )
        if not input.is_meta and torch.is_autocast_enabled(device.type):
            input = input.to(torch.get_autocast_dtype(device.type))
        weight = getattr(self, self.config.parameter_name)
        master = weight if weight.requires_grad and torch.is_grad_enabled() else None
        if master is not None and not self.config.store_master_weights:
            raise UnsupportedError(
                "this FPQuantLinear's weight requires a gradient, but it is stored rounded. "
                "Train it with store_master_weights=True."
            )
        tokens = input.reshape(input.shape[:-1].numel(), self.in_features)
        output: Tensor = Product.apply(tokens, master, self.bias, self._held())
        if input.dim() != 2:  # not as a view, on which an in-place operator would drop FSDP2's hook
            shape = (*input.shape[:-1], self.out_features)
            output = torch.ops.aten._unsafe_view.default(output, shape)
        return output

    def _held(self) -> Held:
        weight = getattr(self, self.config.parameter_name)
        return Held(
            self.config,
            (lambda: weight) if layout_of(Slot(self).parameter) is None else (lambda: self.weight),
            self.weight_global_scale,
            self.act_global_scale,
            self.forward_hadamard_matrix,
        )

    def packed_weight(self) -> tuple[Fp4Packing, Parts]:
        """Whole only while its engine, if it has one, has gathered it."""
        return self._held().packed()

    @property
    def qweight(self) -> Tensor:
        """A packed layer's codes, two to a byte. peft finds the device here, so a
        pseudo-quantized layer answers too."""
        return self.dqweight if "dqweight" in self._parameters else self._part("codes")

    @property
    def scales(self) -> Tensor:
        """A packed layer's block scales, as bytes."""
        return self._part("scales")

    def _part(self, name: str) -> Tensor:
        if not isinstance(self.weight, QuantizedWeight):
            raise AttributeError(name)
        return self.weight.parts[name]

    def _dequantized_weight(self) -> Tensor:
        """By the layer's matrix and global scale, which a checkpoint may have filled in place."""
        packing, parts = self.packed_weight()
        rotated = minifloats.dequantize(*fp4_weights.operands(packing, parts))
        return rotate(rotated, self.forward_hadamard_matrix.T).to(self.weight.dtype)

    def _on_dequantized(self) -> None:
        """`dequantize_weights` has undone the rotation, so this is a plain layer again."""
        for name in (*BUFFERS, "config"):
            delattr(self, name)
        self.__class__ = nn.Linear  # type: ignore[assignment]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Global scales stay float32: in 16 bits they would round or overflow."""
        exact = {name: getattr(self, name) for name in GLOBAL_SCALES}
        super()._apply(fn, recurse)
        for name, scale in exact.items():
            if (moved := getattr(self, name)).dtype != scale.dtype:
                setattr(self, name, scale.to(moved.device))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A sharded weight keeps the key `weight`, under which its engine knows it."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.config.packed and not is_sharded(Slot(self).parameter):
            parts = self.packed_weight()[1]
            if layout_of(Slot(self).parameter):  # torch.save refuses one storage under two dtypes
                parts = {name: part.clone() for name, part in parts.items()}
            del destination[f"{prefix}weight"]
            destination[f"{prefix}qweight"] = parts["codes"]
            destination[f"{prefix}scales"] = parts["scales"]

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """Takes FP-Quant's keys or a full-precision `weight`. `state` is this load's own copy."""
        stored.adapt(self, state, prefix)
        given, held = state.get(f"{prefix}weight"), Slot(self).parameter
        if self.config.packed and isinstance(given, QuantizedWeight) and held is not None:
            state[f"{prefix}weight"] = self._receive(given, held, f"{prefix}weight")
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _receive(self, given: QuantizedWeight, held: Tensor, key: str) -> Tensor:
        """A checkpoint may bring another rotation than its config names."""
        ours: Any = packing_of(self)
        if ours is None or given.shape != (self.out_features, self.in_features):
            return given
        if given.packing != ours.resized(0, len(given)):
            if not stored.differs_in_rotation_or_dtype(given.packing, ours):
                raise CheckpointError(f"{key} is {given.packing}, and the layer holds {ours}")
            if type(held) is not QuantizedWeight:
                raise CheckpointError(
                    f"{key} is {given.packing}, and the layer holds {ours}. Load it before an "
                    "engine takes the model."
                )
            empty = QuantizedWeight(given.packing, given.packing.zeros(held.device), held.dtype)
            set_weight(Slot(self), empty)
        if hasattr(held, "device_mesh"):  # FSDP2 was given a whole checkpoint
            from torch.distributed.tensor import distribute_tensor

            mesh, placements = held.device_mesh, held.placements  # type: ignore[attr-defined]
            return distribute_tensor(given.to(held.dtype), mesh, placements, src_data_rank=None)
        return given.to(held.dtype)

    def extra_repr(self) -> str:
        config = self.config
        mode = "pseudo" if config.pseudoquantization else "packed"
        mode = "master" if config.store_master_weights else mode
        return f"{super().extra_repr()}, {config.forward_dtype} {config.forward_method}, {mode}"


def is_convertible(layer: nn.Module) -> bool:
    """Not a layer with a forward pass of its own, nor one whose parent never calls it."""
    if isinstance(layer, FPQuantLinear):
        return True
    unused = isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
    return isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward and not unused


def check_layer(linear: nn.Module, config: FPQuantConfig) -> None:
    """Whether `from_linear` can take it. No value is read."""
    if not is_convertible(linear):
        raise ConfigError(f"FP-Quant takes an nn.Linear, not a {type(linear).__name__}")
    weight, size = Slot(linear).parameter, config.hadamard_group_size
    if packing_of(linear) or (weight is None and isinstance(linear, FPQuantLinear)):
        raise ConfigError("its weight is quantized already")
    if type(weight) is not nn.Parameter or is_sharded(weight):
        raise UnsupportedError("its weight is sharded or not a plain parameter. Convert it first.")
    if weight.dtype not in WEIGHT_DTYPES:
        raise ConfigError(f"its weight is {weight.dtype}, not float32, bfloat16 or float16")
    if weight.shape[1] % size:
        raise ConfigError(
            f"hadamard_group_size={size} does not divide in_features={weight.shape[1]}. Choose "
            "another size, or list the layer in modules_to_not_convert."
        )


def _checked(linear: nn.Module, config: Any) -> FPQuantConfig:
    config = FPQuantConfig.from_dict({} if config is None else config)
    check_layer(linear, config)
    return config  # type: ignore[no-any-return]
