"""LoRA adapters, through peft."""

import contextlib
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import safetensors
import torch
import transformers

from dsquant import config
from dsquant.errors import CheckpointError, ConfigError, UnsupportedError
from dsquant.utils.log import announce
from dsquant.weights.layers import packed_slots
from dsquant.weights.settings import WeightSettings, read_weight_settings

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
BASE_FILE = "dsquant_base.json"


class LoraSettings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)

    rank: config.Steps = 16
    alpha: Annotated[config.Real, pydantic.Field(gt=0)] = 32
    dropout: config.Beta = 0.0
    targets: Annotated[list[str], pydantic.Field(min_length=1)] | None = None  # all but the head


def read_settings(values: Any, where: str) -> LoraSettings:
    if not isinstance(values, Mapping):
        raise ConfigError(f"{where} should be an object of settings, not {values!r}")
    config.require_known(values, LoraSettings.model_fields, where)
    _peft()
    return config.parse(LoraSettings, values, where)


def add_adapters(
    model: Any,
    settings: LoraSettings,
    stacks: Iterable[str] | None = None,
    task: str | None = "CAUSAL_LM",
) -> torch.nn.Module:
    """Freeze the model, and give it adapters that start as no change.

    `stacks` names the stacked experts that can be targets; by default those that are quantized.
    """
    peft, targets = _peft(), settings.targets
    if stacks is None:
        stacks = [name for name, slot in packed_slots(model).items() if slot.is_stack]
    modules, stacks = [name for name, _ in model.named_modules()], list(stacks)
    for target in targets or ():  # peft is content if any one of them matches
        if not _named(target, modules + stacks):
            ends = {name.rpartition(".")[2] for name in modules + stacks}
            raise config.unknown_name("layer", target, ends, "lora.targets")
    if targets:
        stacks = [name for target in targets for name in _named(target, stacks)]
        targets = [target for target in targets if _named(target, modules)]
    elif stacks and settings.dropout:
        announce("the experts get no adapters, since peft has no lora.dropout for them")
        stacks = []
    lora = peft.LoraConfig(
        task_type=task,
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules="all-linear" if targets is None else targets,
        target_parameters=stacks or None,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft sets for each layer
        try:
            adapted: torch.nn.Module = peft.get_peft_model(model, lora)
        except ValueError as error:
            raise ConfigError(f"lora: {error}") from error
    return adapted


def _named(target: str, names: list[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{target}")]


def save_adapters(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    """`weights` are the model's trainable parameters, whole."""
    try:
        model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"cannot write {folder}: {error}") from error
    shutil.copymode(*(folder / name for name in ADAPTER_FILES))  # or only its owner could read


def require_adapters(folder: Path) -> None:
    """Without these files peft would ask the hub, or unpickle adapter_model.bin."""
    for name in ADAPTER_FILES:
        if not (folder / name).is_file():
            raise CheckpointError(f"{folder / name} is missing")


def adapter_settings(folder: Path) -> Any:
    require_adapters(folder)
    peft = _peft()
    with _naming(folder):
        settings = peft.PeftConfig.from_pretrained(str(folder))
        # Other kinds load further files, and megatron_config imports a module that it names.
        if type(settings) is not peft.LoraConfig or settings.megatron_config:
            raise ValueError("they are not plain LoRA")
    return settings


def load_adapters(model: Any, folder: Path, assign: bool = False) -> Any:
    """peft only warns of an adapter that the files lack, and passes over one too many."""
    settings = adapter_settings(folder)
    with _naming(folder):
        adapted = _peft().get_peft_model(model, settings, low_cpu_mem_usage=assign)
        result = adapted.load_adapter(
            str(folder), adapted.active_adapter, torch_device="cpu", low_cpu_mem_usage=assign
        )
    if odd := [*result.missing_keys, *result.unexpected_keys]:
        raise CheckpointError(f"the adapters in {folder} are of another model: see {odd[0]}")
    return adapted.requires_grad_(False).eval()


@contextlib.contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RuntimeError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot load the adapters in {folder}: {error}") from error


class _Base(pydantic.BaseModel):
    version: Literal[1]
    dtype: Literal["float32", "bfloat16", "float16"]
    weights: dict[str, Any] | None


def describe_base(folder: Path, weights: WeightSettings | None, dtype: torch.dtype) -> None:
    """Record beside the adapters how the recipe loaded their frozen model."""
    stated = weights and weights.model_dump(exclude_none=True)
    name = str(dtype).removeprefix("torch.")
    record = _Base.model_validate({"version": 1, "dtype": name, "weights": stated})
    (folder / BASE_FILE).write_text(record.model_dump_json(indent=1), encoding="utf-8")


def base_arguments(folder: Path | None) -> dict[str, Any]:
    """For `load_model`, to get the model that these adapters were trained over."""
    if folder is None or not (path := folder / BASE_FILE).exists():
        return {"format": None}
    record = config.parse(_Base, config.read_config(path), f"cannot read {path}")
    arguments: dict[str, Any] = {"format": None}
    if record.weights is not None:
        stated = read_weight_settings(record.weights, str(path)).arguments()
        arguments |= {key: value for key, value in stated.items() if value is not None}
    causal = transformers.AutoModelForCausalLM  # which may be only a part of the stored model
    return arguments | {"dtype": getattr(torch, record.dtype), "model_class": causal}


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise UnsupportedError("LoRA needs peft: pip install 'dsquant[lora]'") from error
    return peft
