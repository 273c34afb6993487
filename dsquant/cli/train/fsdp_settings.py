"""The training recipe's YAML config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from dsquant import config
from dsquant.errors import ConfigError
from dsquant.optim.build import registry
from dsquant.weights.settings import WeightSettings, read_weight_settings


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    strategy: Literal["fsdp2", "hsdp", "fsdp1", "ddp"]
    optimizer: dict[str, Any]  # as in a DeepSpeed config
    micro_batch_size: config.Steps = 8
    accumulation_steps: config.Steps | None = None
    batch_size: config.Steps | None = None  # of all ranks; sets accumulation_steps
    gradient_clipping: config.NonNegative = 0.0
    warmup_steps: Annotated[config.Integer, pydantic.Field(ge=0)] = 0
    precision: Literal["fp32", "bf16", "pure_bf16", "fp16"] = "fp32"
    cpu_offload: bool = False
    shard_size: config.Steps | None = None
    use_orig_params: bool = True
    lora: dict[str, Any] | None = None  # validated by hf.lora
    weights: WeightSettings | None = None

    @pydantic.model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for key, owner in (("shard_size", "hsdp"), ("use_orig_params", "fsdp1")):
            if key in self.model_fields_set and self.strategy != owner:
                raise ValueError(f"{key} is for strategy {owner}, not {self.strategy}")
        if self.lora is not None and self.strategy not in ("fsdp2", "hsdp"):
            raise ValueError(f"lora is for strategy fsdp2 or hsdp, not {self.strategy}")
        if self.cpu_offload and self.strategy == "ddp":
            raise ValueError("ddp has no cpu_offload; use strategy fsdp2")
        if self.batch_size and self.accumulation_steps:
            raise ValueError("give batch_size or accumulation_steps, not both")
        return self

    def releases_gradients(self) -> bool:
        return registry.check(self.optimizer).options.gradient_release

    def accumulation_on(self, ranks: int) -> int:
        """Micro-batches per step."""
        steps, at_once = self.accumulation_steps or 1, self.micro_batch_size * ranks
        if self.batch_size:
            steps, rest = divmod(self.batch_size, at_once)
            if rest:
                raise ConfigError(
                    f"batch_size {self.batch_size} is not a multiple of micro_batch_size "
                    f"{self.micro_batch_size} times {ranks} rank(s)"
                )
        if steps > 1 and self.cpu_offload and self.strategy == "fsdp1":
            raise ConfigError("fsdp1 cannot accumulate gradients with cpu_offload; use fsdp2")
        needs_gradients = {
            "accumulation_steps above 1": steps > 1,
            "gradient_clipping": self.gradient_clipping,
            "precision fp16": self.precision == "fp16",
        }
        for setting in filter(needs_gradients.get, needs_gradients):
            if self.releases_gradients():
                raise ConfigError(
                    "optimizer.params.gradient_release updates in the backward pass, which rules "
                    f"out {setting}. Remove one of the two."
                )
        return steps


def read_config(path: Path, lr: float | None = None, bits: int | None = None) -> Settings:
    """Read the file, and check all that needs no model. `lr` and `bits` override its values."""
    values = config.read_config(path, yaml_by_default=True)
    if "zero_optimization" in values:
        raise ConfigError(f"{path} is a DeepSpeed config; pass it as --deepspeed_config")
    if "distributed_type" in values:
        raise ConfigError(f"{path} is a config of `accelerate launch`, not of dsquant train")
    if values.get("lora", {}) is None:  # None would silently train every weight
        raise ConfigError(f"{path}: lora is empty. Give its settings, or {{}} for the defaults.")
    if "weights" in values:
        values["weights"] = read_weight_settings(values["weights"], f"{path}: weights")
    settings = config.parse(Settings, values, str(path))
    block = dict(settings.optimizer)
    try:
        for key in block:
            config.refuse_near_miss(key, ("type", "params"), "optimizer")
        if not registry.is_ours(block.get("type")):
            raise config.unknown_name("type", block.get("type"), registry.CLASSES, "optimizer")
        registry.check(block)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    given = {key: value for key, value in (("lr", lr), ("bits", bits)) if value is not None}
    block["params"] = {**(block.get("params") or {}), **given}
    return settings.model_copy(update={"optimizer": block})
