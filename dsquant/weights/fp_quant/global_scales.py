"""NVFP4's global scales, from the range that an observer finds in the rotated values."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dsquant.errors import ConfigError
from dsquant.formats.minifloats import NVFP4_LARGEST
from dsquant.kernels.rotations import rotate, rotation_matrix
from dsquant.weights.calibration import device_of, watch_inputs
from dsquant.weights.fp_quant.config import FPQuantConfig
from dsquant.weights.fp_quant.linear import FPQuantLinear
from dsquant.weights.observers.base import Observer
from dsquant.weights.observers.granularity import PerTensor
from dsquant.weights.observers.min_max import MinMaxObserver
from dsquant.weights.quantize import naming
from dsquant.weights.ranges import ObserverLike, make_observer

# On this grid an observer's scale is the inverse of the global scale.
_GRID = {
    "target_dtype": torch.int16,
    "quant_min": -int(NVFP4_LARGEST),
    "quant_max": int(NVFP4_LARGEST),
}


class Calibrator:
    """With neither an observer nor data, the global scales stay as they are."""

    def __init__(
        self, config: FPQuantConfig, observer: ObserverLike | None, has_data: bool
    ) -> None:
        self._config, self._observer = config, observer or MinMaxObserver
        self._active = observer is not None or has_data
        self.act_scales: dict[str, float | None] = {}
        if self._active and config.forward_dtype != "nvfp4":
            raise ConfigError(
                "observer and calibration choose global scales, and those of "
                "forward_dtype='mxfp4' are constants"
            )
        if self._fresh().settings.granularity != PerTensor():
            raise ConfigError("a global scale covers a tensor, so its observer must be PerTensor")

    def watch(self, model: nn.Module, layers: Mapping[str, nn.Module], data: Iterable[Any]) -> None:
        """Every rank calls this, and gets the same scales."""
        observers = {name: self._fresh() for name in layers}
        matrices = {name: self._matrix(layer) for name, layer in layers.items()}

        def see(name: str, tokens: Tensor) -> None:
            observers[name](rotate(tokens.float(), matrices[name]))

        watch_inputs(model, layers, data, see)
        idle = []
        for name, observer in observers.items():
            observer.to(device_of(model)).all_reduce()  # an idle one is still on the host
            if any(part.numel() for part in observer.buffers()):  # an expert may have had no token
                with naming(name):
                    self.act_scales[name] = _global_scale(observer)
            else:
                idle.append(name)
        if idle:
            warnings.warn(
                f"calibration gave {len(idle)} layer(s) no input, {idle[0]} among them, so their "
                "act_global_scale is not calibrated",
                stacklevel=3,
            )

    def convert(self, name: str, linear: nn.Linear) -> FPQuantLinear:
        with naming(name):
            weight_scale = None
            if self._active:
                observer = self._fresh()
                observer(rotate(linear.weight.detach().float(), self._matrix(linear)))
                weight_scale = _global_scale(observer)
            return FPQuantLinear.from_linear(
                linear,
                self._config,
                weight_global_scale=weight_scale,
                act_global_scale=self.act_scales.get(name),
            )

    def _fresh(self) -> Observer:
        observer = make_observer(self._observer)
        grid = {} if observer.settings.model_fields_set & _GRID.keys() else _GRID
        return observer.fresh(mapping_type="symmetric", **grid)

    def _matrix(self, layer: nn.Module) -> Tensor:
        config = self._config
        if isinstance(layer, FPQuantLinear) and not layer.config.rounds_unlike(config):
            return layer.forward_hadamard_matrix
        return rotation_matrix(config.transform_init, config.hadamard_group_size)


def _global_scale(observer: Observer) -> float | None:
    """It takes the range's end to NVFP4's largest value. None where all values were zero."""
    largest = max(end.abs().max().item() for end in observer.calculate_range())
    if largest < 2.0**-100:
        return None
    # Down to a bfloat16, since transformers casts it to one and the codes would not follow.
    scale = torch.tensor(NVFP4_LARGEST / largest * (1 + 2**-20), dtype=torch.float32, device="cpu")
    return (scale.view(torch.int32) & -(1 << 16)).view(torch.float32).item()
