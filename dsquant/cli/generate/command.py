"""Continue a prompt."""

import datetime
import resource
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dsquant.cli import ranks
from dsquant.cli.train.run_folder import ADAPTER, MODEL
from dsquant.errors import ConfigError
from dsquant.hf import chat, empty_model, files, lora, models
from dsquant.kernels.backends import fastest_device
from dsquant.optim.memory import format_bytes
from dsquant.utils.requirements import require


def run(options: Namespace) -> None:
    _resolve_run(options)
    if options.adapter:
        lora.require_adapters(options.adapter)
    config = empty_model.read_config(files.locate(options.model))
    has_own = options.adapter and (options.adapter / "tokenizer_config.json").exists()
    tokenizer = models.load_tokenizer(str(options.adapter) if has_own else options.model)
    prompt = _prompt(tokenizer, options)
    if prompt.numel() + options.max_new_tokens > (most := models.positions(config)):
        raise ConfigError(
            f"the prompt's {prompt.numel()} tokens and --max-new-tokens {options.max_new_tokens} "
            f"exceed the {most} of {options.model}"
        )
    path = options.deepspeed_config
    model, device = _partitioned(path, options) if path else _in_memory(options)
    if options.chat:
        chat.Template(tokenizer, datetime.date.today()).stop_at_end_of_answer(
            model.generation_config
        )
    is_first_rank = not dist.is_initialized() or dist.get_rank() == 0
    streamer = models.printer(tokenizer, skip_prompt=options.chat)
    sampling = {"temperature": options.temperature} if options.temperature else {}
    torch.manual_seed(options.seed)  # the same on all ranks, so that they stop together
    began = time.perf_counter()
    tokens = model.generate(
        input_ids=prompt.to(device),
        attention_mask=torch.ones_like(prompt, device=device),
        max_new_tokens=options.max_new_tokens,
        do_sample=bool(sampling),
        num_beams=1,
        use_cache=True,
        streamer=streamer if is_first_rank else None,
        synced_gpus=path is not None and dist.get_world_size() > 1,
        **sampling,
    )
    if is_first_rank:
        _report(tokens.shape[1] - prompt.numel(), time.perf_counter() - began, device)


def _resolve_run(options: Namespace) -> None:
    """--model may be what `dsquant train` has left: its output, or the adapters in that."""
    folder = Path(options.model)
    if options.adapter or (folder / files.CONFIG).exists():
        return
    if (folder / MODEL / files.CONFIG).exists():
        options.model = str(folder / MODEL)
    for adapter in (folder / ADAPTER, folder):
        if (adapter / lora.ADAPTER_FILES[0]).exists():
            if not (base := lora.adapter_settings(adapter).base_model_name_or_path):
                raise ConfigError(f"{adapter} names no model. Give --model, and it as --adapter.")
            options.model, options.adapter = base, adapter


def _prompt(tokenizer: Any, options: Namespace) -> torch.Tensor:
    try:
        options.prompt.encode()
    except UnicodeEncodeError:
        raise ConfigError("--prompt is not UTF-8") from None
    if not options.chat:
        tokens = tokenizer(options.prompt, verbose=False).input_ids
    elif tokenizer.chat_template:
        message = {"role": "user", "content": options.prompt}
        try:
            tokens = tokenizer.apply_chat_template([message], add_generation_prompt=True).input_ids
        except Exception as error:  # a model's template can raise anything
            raise ConfigError(f"the chat template of {options.model} fails: {error}") from error
    else:
        raise ConfigError(f"--chat needs a chat template, and {options.model} has none")
    if not tokens:
        raise ConfigError("--prompt is empty")
    return torch.tensor([tokens])


def _load(options: Namespace, **loading: Any) -> Any:
    model = models.load_causal(options.model, **loading)
    return lora.load_adapters(model, options.adapter) if options.adapter else model


def _in_memory(options: Namespace) -> tuple[Any, torch.device]:
    device = fastest_device()
    format = None if options.format == "none" else options.format or "auto"
    loading: dict[str, Any] = {"format": format, "group_size": options.group_size}
    was_recorded = options.adapter and (options.adapter / lora.BASE_FILE).exists()
    if was_recorded and (options.format, options.group_size) == (None, None):
        loading = lora.base_arguments(options.adapter)  # as the adapters were trained over it
        del loading["model_class"]
    loading |= {"dtype": options.dtype} if options.dtype else {}
    return _load(options, device=device, **loading), device


def _partitioned(path: Path, options: Namespace) -> tuple[Any, torch.device]:
    require("deepspeed", "--deepspeed_config")
    from dsquant.cli.train import deepspeed_engine
    from dsquant.deepspeed import inference_engine
    from dsquant.deepspeed.config import block, settings
    from dsquant.deepspeed.weights.loading import Partitioner

    config = settings.read(path)
    for flag in ("format", "group_size", "dtype"):
        if getattr(options, flag) is not None:
            raise ConfigError(f"with --deepspeed_config, {path} gives the {flag}")
    weights = block.read_weights(config)
    ranks.prepare_environment()
    deepspeed_engine.start_ranks(ranks.share_gpu())
    with deepspeed_engine.named_refusals():
        place = Partitioner(config)
    arguments = weights.arguments() if weights else {"format": None}
    model = _load(options, dtype=place.dtype, place=place, **arguments)
    with deepspeed_engine.named_refusals():
        engine = inference_engine(model, config)
    return engine.module, engine.device


def _report(tokens: int, seconds: float, device: torch.device) -> None:
    unit = 1 if sys.platform == "darwin" else 1024
    peak = format_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit)
    if device.type != "cpu":
        peak += f", and {format_bytes(torch.accelerator.max_memory_allocated(device))} on the GPU"
    print(
        f"{tokens} tokens at {tokens / seconds:.2f} a second; peak memory {peak}", file=sys.stderr
    )
