"""FP-Quant's part in `load_model` and `save_model`."""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.hf.stored import Stored
from dsquant.weights.fp_quant import FPQuantConfig, FPQuantLinear, to_fp_quant
from dsquant.weights.fp_quant.config import METHOD
from dsquant.weights.fp_quant.convert import Places, plan_layers, warn_of_idle_names
from dsquant.weights.fp_quant.global_scales import Calibrator
from dsquant.weights.fp_quant.linear import is_convertible
from dsquant.weights.fp_quant.stored import BUFFERS, WEIGHTS, require_keys
from dsquant.weights.ranges import ObserverLike


@dataclass(frozen=True)
class LoadSettings:
    config: FPQuantConfig
    saved: FPQuantConfig | None  # the checkpoint's, unless that is in full precision
    calibrator: Calibrator

    @classmethod
    def of(
        cls, model_config: Any, given: Any, observer: ObserverLike | None, has_data: bool
    ) -> Self | None:
        """None if this load has nothing to do with FP-Quant."""
        described = _described(model_config)
        if getattr(model_config, "quantization_config", None) and not described:
            return None  # another library's
        saved = FPQuantConfig.from_dict(described) if described else None
        config = saved if given is None else FPQuantConfig.from_dict(given)
        if config is None:
            return None
        if saved is not None:
            _require_readable(saved, config)
            if (observer is not None or has_data) and not saved.store_master_weights:
                raise ConfigError("the checkpoint is quantized, so it cannot be calibrated anew")
        return cls(config, saved, Calibrator(config, observer, has_data))

    def watch(self, model: nn.Module, calibration: Iterable[Any]) -> None:
        self.calibrator.watch(model, _converted(model), calibration)


def _described(model_config: Any) -> dict[str, Any] | None:
    """The config's `quantization_config`, if that is FP-Quant's."""
    found = getattr(model_config, "quantization_config", None)
    return found if isinstance(found, dict) and found.get("quant_method") == METHOD else None


def _require_readable(saved: FPQuantConfig, wanted: FPQuantConfig) -> None:
    """Master weights can be loaded in another mode. Rounded weights cannot."""
    field = saved.rounds_unlike(wanted)
    if sorted(saved.modules_to_not_convert) != sorted(wanted.modules_to_not_convert):
        field = "modules_to_not_convert"
    if not saved.store_master_weights and saved.weight_keys != wanted.weight_keys:
        field = "store_master_weights" if wanted.store_master_weights else "pseudoquantization"
    if field:
        raise ConfigError(
            f"the checkpoint has {field}={getattr(saved, field)!r}, not "
            f"{getattr(wanted, field)!r}. Leave out quantization_config, or load the unquantized "
            "model."
        )


class Layers:
    """The layers of one empty model that become `FPQuantLinear`, each as its weight is reached."""

    def __init__(self, model: Any, stored: Stored, request: LoadSettings | None) -> None:
        self._model, self._stored, self._request = model, stored, request
        self._layers: dict[str, nn.Linear] = {}
        self.keys: set[str] = set()  # stored tensors that only the converted layers have
        self.supplied: set[str] = set()  # the plain model's weights that those replace
        if request is None:
            return
        self._layers, self._places = plan_layers(model, request.config), Places(model)
        model.config.quantization_config = request.config.to_dict()
        if (saved := request.saved) is None:
            warn_of_idle_names(model, request.config)
        else:
            for name in self._layers:
                found = [key for key in (*WEIGHTS, *BUFFERS) if f"{name}.{key}" in stored]
                needed = () if saved.store_master_weights else saved.weight_keys
                require_keys(saved, needed, found, f"{name}.")
                empty = {key for key in found if not stored.headers[f"{name}.{key}"].numel()}
                for key in empty - set(saved.weight_keys):  # transformers saves empty placeholders
                    stored.forget(f"{name}.{key}")
                self.keys |= {f"{name}.{key}" for key in (*needed, *BUFFERS)}
                if needed:
                    self.supplied.add(f"{name}.weight")

    def convert(self, names: list[str], device: torch.device | str) -> list[str]:
        """Convert the layers that share the weight `names`, and name the resulting tensors."""
        ours = [name for name in names if name.removesuffix(".weight") in self._layers]
        if not ours or self._request is None:
            return names[:1]
        config = self._request.config
        for name in (name.removesuffix(".weight") for name in ours):
            layer = self._layers.pop(name)
            self._places.replace(layer, self._read(self._request, name, layer, device))
        if config.store_master_weights:
            return names[:1]
        if len(names) > 1:  # a head that was tied now has a weight of its own
            self._model.config.get_text_config().tie_word_embeddings = False
            for name in ours:
                self._model.all_tied_weights_keys.pop(name, None)
        others = [name for name in names if name not in ours]
        return others[:1] + [name.removesuffix("weight") + config.parameter_name for name in ours]

    def _read(
        self, request: LoadSettings, name: str, linear: nn.Linear, device: torch.device | str
    ) -> FPQuantLinear:
        saved, prefix = request.saved, f"{name}."
        if saved is None:
            return request.calibrator.convert(name, linear)
        layer = FPQuantLinear.from_linear(
            linear, saved if saved.store_master_weights else request.config
        )
        keys = (prefix + key for key in (*WEIGHTS[1:], *BUFFERS))
        state = {key: self._stored[key].to(device) for key in keys if key in self._stored}
        if saved.store_master_weights:
            state[f"{prefix}weight"] = linear.weight
        assigning = {"assign_to_params_buffers": True}
        errors: list[str] = []
        layer._load_from_state_dict(state, prefix, assigning, False, [], [], errors)
        if errors:
            raise CheckpointError(f"{self._stored.folder}: {errors[0]}")
        return request.calibrator.convert(name, layer) if saved.store_master_weights else layer


def _converted(model: nn.Module) -> dict[str, FPQuantLinear]:
    return {name: part for name, part in model.named_modules() if isinstance(part, FPQuantLinear)}


def describe(model: nn.Module, model_config: Any) -> None:
    """Give `model_config` the `quantization_config` that rebuilds the model's layers."""
    layers = _converted(model)
    if not layers:
        if _described(model_config):
            del model_config.quantization_config
        return
    (first, config), *_ = ((name, layer.config) for name, layer in layers.items())
    skipped = config.modules_to_not_convert
    ends = [end for end in skipped if not any(name.endswith(end) for name in layers)]
    for name, layer in model.named_modules():
        if name not in layers:
            if is_convertible(layer) and not name.endswith(tuple(ends)):
                ends.append(name)
        elif replace(layers[name].config, modules_to_not_convert=skipped) != config:
            raise UnsupportedError(
                f"{name} and {first} have different FPQuantConfigs, and a checkpoint has one"
            )
    model_config.quantization_config = replace(config, modules_to_not_convert=ends).to_dict()


def state_keys(empty: Any) -> Set[str]:
    """The state dict's keys once `load_model` has filled this empty model."""
    if described := _described(empty.config):
        to_fp_quant(empty, described)
    return empty.state_dict().keys()  # type: ignore[no-any-return]
