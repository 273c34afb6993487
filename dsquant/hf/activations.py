"""The bytes that a forward and a backward pass hold, counted on a model without memory."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsquant.errors import UnsupportedError

aten = torch.ops.aten


class Pass(NamedTuple):
    """What one micro-batch is."""

    sequences: int
    length: int
    checkpointing: bool


class Peak(NamedTuple):
    activations: int = 0  # with the gradients that are being made
    logits: int = 0  # with their copies in float32, and their gradients


def peak(model: Any, batch: Pass) -> Peak:
    """`model` is on the meta device. A parameter's gradient counts only until it is complete."""
    tokens = torch.zeros(batch.sequences, batch.length, dtype=torch.long, device="meta")
    vocabulary = model.config.get_text_config().to_dict().get("vocab_size")
    meter = _Meter([*model.parameters(), *model.buffers()], tokens.numel(), vocabulary)
    hooks = [
        param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
        for param in model.parameters()
        if param.requires_grad
    ]
    try:
        with _fused_attention(), meter:
            model.train()(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    except Exception as error:  # a model's code can raise anything
        raise UnsupportedError(
            f"cannot count the activations of {type(model).__name__} on text: {error!r:.200}. "
            "Leave out --sequence-length, and give --headroom."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    return meter.peak


class _Meter(TorchDispatchMode):
    def __init__(self, known: list[torch.Tensor], tokens: int, vocabulary: int | None) -> None:
        super().__init__()
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in known)
        self._tokens, self._vocabulary = tokens, vocabulary
        self._alive, self._last, self.peak = [0, 0], None, Peak()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            # Models ask such things as whether all tokens count, or any is special.
            return self._last is aten.all if args[0].dtype == torch.bool else 0
        if op is aten.bincount.default:  # the experts' memory is the same however tokens are routed
            return torch.tensor([args[0].numel()], device="cpu")
        result, self._last = op(*args, **(kwargs or {})), op.overloadpacket
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                is_logits = tensor.shape[-1:] == (self._vocabulary,)
                is_logits = is_logits and tensor.shape[:-1].numel() == self._tokens
                self._add(is_logits, storage.nbytes())
                weakref.finalize(storage, self._add, is_logits, -storage.nbytes()).atexit = False
        return result

    def _add(self, is_logits: bool, size: int) -> None:
        self._alive[is_logits] += size
        self.peak = max(self.peak, Peak(*self._alive), key=sum)


@contextlib.contextmanager
def _fused_attention() -> Iterator[None]:
    """The meta device has only the attention that keeps a score for each pair of tokens."""

    def fused(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Any:
        return _Attention.apply(query, key, value, attn_mask)

    original = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = fused
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = original


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, mask: Any) -> torch.Tensor:
        batch, heads, length, _ = query.shape
        out: torch.Tensor = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_empty(batch, heads, length, dtype=torch.float32)
        bias = None if mask is None else mask.to(query.dtype)
        ctx.save_for_backward(query, key, value, bias, out, sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(each) if wanted else None for each, wanted in inputs)
