"""Train a causal language model on text or chats."""

import contextlib
import datetime
import functools
import math
import re
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from dsquant import kernels, memory_report
from dsquant.cli import data, ranks
from dsquant.cli.train import checkpoints, corpus, engines, frozen, result
from dsquant.cli.train.run_folder import ADAPTER, MODEL, RunFolder
from dsquant.errors import ConfigError, DSQuantError
from dsquant.fsdp.dtensors import local
from dsquant.hf import chat, lora, models
from dsquant.kernels.noise import digest
from dsquant.optim.base import QuantizedOptimizer
from dsquant.optim.memory import format_bytes
from dsquant.utils.shapes import whole_shape

_TEXT_LENGTH, _CHAT_LENGTH = 128, 2048
_MAY_NOT_STOP = (
    "This model has no chat template of its own, so it may not know the token that ends an answer. "
    "Adapters can teach it only if lora.targets includes the head, such as lm_head."
)


def run(options: Namespace) -> None:
    if options.resume and options.output is None:
        raise ConfigError("--resume needs the --output folder of the run")
    engine = engines.choose(options)
    documents = (
        data.read_examples(options.data, options.field)
        if options.data
        else data.python_documentation()
    )
    ranks.prepare_environment()
    engine.start_ranks(ranks.share_gpu())
    with contextlib.ExitStack() as held:
        folder = ranks.on_first_rank(lambda: RunFolder.claim(options.output, options.resume, held))
        ranks.require_shared(folder.path)
        _Run(options, engine, documents, folder).train()


def _with_defaults_stated(engine: engines.Engine, saved: dict[str, Any]) -> engines.Engine:
    """A resume quantizes the frozen weights again, and must do so with the defaults that it had."""
    if not (weights := engine.weights):
        return engine
    defaults = {"experts": True} | ({"deepspeed_codes": False} if weights.format == "int8" else {})
    stated = {key: (saved.get("weights") or {}).get(key, value) for key, value in defaults.items()}
    stated |= weights.model_dump(exclude_none=True)
    return engine._replace(weights=weights.model_copy(update=stated))


def _optimizer_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A resume must keep these, since the checkpoint would override an edited config."""
    params = {key: value for key, value in optimizer.defaults.items() if key != "bits"}
    if isinstance(optimizer, QuantizedOptimizer):
        params.setdefault("master_bits", 16)
        params.setdefault("amsgrad", False)
        params["min_8bit_size"] = optimizer.options.min_8bit_size
    settings = {f"optimizer.params.{key}": value for key, value in params.items()}
    return {"optimizer.type": _update_rule(optimizer), **settings}


def _update_rule(optimizer: torch.optim.Optimizer) -> str:
    """One name for all the classes that can continue each other's runs."""
    name = re.sub(r"^(Paged|Fused|DeepSpeedCPU)|\d+bit$", "", type(optimizer).__name__)
    if name not in ("Adam", "AdamW"):
        return name
    is_decoupled = optimizer.defaults.get("decoupled_weight_decay")
    return "AdamW" if getattr(optimizer, "adam_w_mode", is_decoupled) else "Adam"


def _in_full(engine: engines.Engine, name: str | None, length: int) -> models.LanguageModel:
    if name is None:
        return models.small_llama(length)
    dtype, place = engine.shards()
    if place and models.is_plain_safetensors(name):
        return models.pretrained(name, length, format=None, dtype=dtype, place=place, strict=False)
    if place:
        _print_once(f"Every rank loads all of {name}, since it is not plain safetensors")
    return models.pretrained(name, length)


def _trains_head(model: Any) -> bool:
    return any(param.requires_grad for param in model.get_output_embeddings().parameters())


def _print_once(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


class _Run:
    def __init__(
        self, options: Namespace, engine: engines.Engine, documents: list[Any], folder: RunFolder
    ) -> None:
        self.options, self.folder = options, folder
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(options.seed)
        is_chat = isinstance(documents[0], chat.Conversation)
        length = options.sequence_length or _TEXT_LENGTH
        saved = checkpoints.saved_settings(folder) if options.resume else {}
        began = saved.get("began") or ranks.on_first_rank(datetime.date.today).isoformat()
        engine = _with_defaults_stated(engine, saved)
        self.base = base = frozen.Base(engine) if engine.lora else None
        load = base.with_adapters if base else functools.partial(_in_full, engine)
        model = load(options.model, length)
        self.module, self.tokenizer = model.module, model.tokenizer
        if options.chat_template:
            if is_chat and not self.tokenizer.chat_template and not _trains_head(self.module):
                _print_once(_MAY_NOT_STOP)
            self.tokenizer.chat_template = models.chat_template(options.chat_template)
        if is_chat:
            most = min(_CHAT_LENGTH, models.positions(self.module.config))
            length = options.sequence_length or int(most)
            self.corpus = self._chats(documents, length, datetime.date.fromisoformat(began))
        else:
            self.corpus = corpus.Text(model.tokenize(documents), length, options.seed)
        if options.gradient_checkpointing:
            models.checkpoint_activations(self.module, engine.reentrant)
        shapes = {
            name: list(whole_shape(param))
            for name, param in self.module.named_parameters()
            if param.requires_grad or not base
        }
        _print_once(
            f"Training {'adapters for ' if base else ''}{options.model or 'a small Llama'} "
            f"({sum(map(math.prod, shapes.values())):,} parameters) on "
            f"{options.data or 'the Python language reference'}, with {self.ranks} rank(s)"
        )
        self.trainer = trainer = engine.trainer(model.module)
        self.batch_size = trainer.micro_batch_size * trainer.accumulation_steps * self.ranks
        settings = {
            "--sequence-length": length,
            "--seed": options.seed,
            "the tokens": self.corpus.fingerprint,
            "began": began,  # the date that a chat template is given
            "the batch size": self.batch_size,
            **trainer.fixed_settings,
            **_optimizer_settings(trainer.optimizer),
            **(base.fixed_settings() if base else {}),
        }
        self.identity = checkpoints.RunIdentity(engine.name, shapes, settings)

    def _chats(
        self, conversations: list[chat.Conversation], length: int, today: datetime.date
    ) -> corpus.Corpus:
        if not self.tokenizer.chat_template:
            raise ConfigError(
                f"{self.options.data} holds chats, and the model has no chat template. Give "
                "--chat-template a Jinja file, or a model that has one."
            )
        template = chat.Template(self.tokenizer, today)
        chats = corpus.Chats(template, conversations, length, self.options.seed)
        if chats.too_long:
            _print_once(
                f"{chats.too_long} conversation(s) are cut at --sequence-length {length}. "
                f"{chats.left_out} of them lose every answer, and are left out."
            )
        template.stop_at_end_of_answer(self.module.generation_config)
        return chats

    def train(self) -> None:
        options = self.options
        start = self._resume() if options.resume else 0
        loss_before, seconds = self._held_out_loss(), []
        steps = range(start + 1, options.steps + 1)
        progress = tqdm(
            steps,
            initial=start,
            total=options.steps,
            unit="step",
            mininterval=1,
            disable=self.rank > 0,
        )
        for step in progress:
            began, lr = time.perf_counter(), float(self.trainer.optimizer.param_groups[0]["lr"])
            loss, applied = self._step(step)
            seconds.append(time.perf_counter() - began)
            if not math.isfinite(loss):
                raise DSQuantError(f"the loss is {loss} at step {step}; try a lower --lr")
            progress.set_postfix(loss=f"{loss:.4f}", refresh=False)
            record = {"step": step, "loss": loss, "lr": lr, "tokens": self._tokens_after(step)}
            record["seconds"] = round(seconds[-1], 4)
            if not applied:
                record["skipped"] = True
                _print_once(f"Step {step} was skipped: its gradients are not finite")
            ranks.on_first_rank(functools.partial(self.folder.log, record))
            if step % options.save_every == 0 or step == options.steps:
                if name := self._first_not_finite():
                    raise DSQuantError(
                        f"{name} is not finite after step {step}, so nothing was saved. Earlier "
                        "checkpoints are unchanged; try a lower --lr."
                    )
                checkpoints.save(self.folder, step, self.identity, self._save)
        timed = seconds[1:] or seconds  # the first step compiles
        tokens = self._tokens_after(options.steps) - self._tokens_after(options.steps - len(timed))
        if not math.isfinite(loss := self._held_out_loss()):
            raise DSQuantError(f"the held-out loss is {loss} at the end; try a lower --lr")
        self._report(loss_before, loss, tokens / sum(timed) if timed else 0.0)
        self._save_result()

    def _tokens_after(self, step: int) -> int:
        return self.corpus.tokens_before(step * self.batch_size)

    def _save_result(self) -> None:
        if self.base:
            folder = self.folder.path / ADAPTER
            ranks.on_first_rank(lambda: self.folder.copy_from_newest(ADAPTER))
            ranks.on_first_rank(lambda: result.save_tokenizer(self.tokenizer, folder))
            _print_once(f"Adapters         {folder}")
        else:
            folder = self.folder.path / MODEL
            result.save_model(self.trainer, self.module, self.tokenizer, folder)
            _print_once(f"Model            {folder}")

    def _first_not_finite(self) -> str | None:
        """The name of a weight that is NaN or infinite on any rank."""

        def search() -> str | None:
            for name, weight in self.trainer.local_weights():
                if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
                    return name
            return None

        return next(filter(None, ranks.on_every_rank(search)), None)

    def _save(self, folder: Path) -> None:
        self.trainer.save(folder)
        if base := self.base:
            weights, adapters = self.trainer.trainable_weights(), folder / ADAPTER
            ranks.on_first_rank(lambda: lora.save_adapters(self.module, weights, adapters))
            ranks.on_first_rank(lambda: base.describe(adapters))

    def _step(self, step: int) -> tuple[float, bool]:
        trainer, size, losses = self.trainer, self.trainer.micro_batch_size, []
        torch.manual_seed(digest(self.options.seed, step, self.rank))  # dropout resumes exactly

        first = (step - 1) * self.batch_size
        # The engines average the micro-batches' losses, and every token is to count the same.
        predictions = self.corpus.predictions(first, self.batch_size)

        def loss_of(micro_step: int) -> torch.Tensor:
            batch = self.corpus.batch(first + (micro_step * self.ranks + self.rank) * size, size)
            weight = batch.predictions * (self.batch_size // size) / predictions
            loss = self._loss(batch) * weight
            losses.append(loss.detach().float())
            return loss

        trainer.model.train()
        applied = trainer.step(loss_of)
        (summed,) = ranks.total(torch.stack(losses).mean().item(), device=trainer.device)
        return summed / self.ranks, applied

    def _loss(self, batch: corpus.Batch) -> torch.Tensor:
        tokens, labels = (part.to(self.trainer.device) for part in batch)
        return models.next_token_loss(self.trainer.model, tokens, labels)

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        trainer, summed = self.trainer, 0.0
        trainer.model.eval()
        batches = self.corpus.held_out(trainer.micro_batch_size)
        for first in range(0, len(batches), self.ranks):
            # A sharded model needs every rank in every pass, so spare ranks repeat a batch.
            counts = first + self.rank < len(batches)
            batch = batches[first + self.rank * counts]
            summed += self._loss(batch).item() * batch.predictions * counts
        (total,) = ranks.total(summed, device=trainer.device)
        return total / sum(batch.predictions for batch in batches)

    def _resume(self) -> int:
        checkpoint, step = checkpoints.newest(self.folder, self.identity, self.trainer.SET_BY)
        if step > self.options.steps:
            raise ConfigError(
                f"--steps {self.options.steps} is the total, and {checkpoint} is past it"
            )
        ranks.on_every_rank(lambda: self.trainer.load(checkpoint))
        if name := self._first_not_finite():
            raise checkpoints.damaged(f"{name} is not finite in {checkpoint}", checkpoint)
        ranks.on_first_rank(lambda: self.folder.forget_metrics_after(step))
        _print_once(f"Resumed from {checkpoint}")
        return step

    def _report(self, loss_before: float, loss: float, tokens_per_second: float) -> None:
        optimizer = self.trainer.optimizer
        here = memory_report(optimizer)
        state, float32, parameters = ranks.total(
            here.state, here.float32_state, here.parameters, device=self.trainer.device
        )
        backend = None
        if isinstance(optimizer, QuantizedOptimizer) and optimizer.state:
            backend = kernels.backend_for(local(next(iter(optimizer.state))).device).NAME
        summary = {
            "steps": self.options.steps,
            "held_out_loss": loss,
            "held_out_loss_before": loss_before,
            "tokens_per_second": tokens_per_second,
            "state_bytes": int(state),
            "float32_state_bytes": int(float32),
            "state_bytes_per_parameter": state / max(parameters, 1),
            "backend": backend,
        }
        ranks.on_first_rank(lambda: self.folder.write_summary(summary))
        _print_once(
            f"Held-out loss    {loss:.4f} (was {loss_before:.4f})\n"
            f"Throughput       {tokens_per_second:,.0f} tokens per second\n"
            f"Optimizer state  {format_bytes(state)} on all ranks\n"
            f"Memory saved     {format_bytes(float32 - state)} of fp32's {format_bytes(float32)}\n"
            f"Output           {self.folder.path}"
        )
