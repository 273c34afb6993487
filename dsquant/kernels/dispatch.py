"""The kernels' entry points: tensors of any shape and stride in, contiguous work out."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from dsquant.errors import ConfigError
from dsquant.formats.state import Codec, Encoded, Layout
from dsquant.kernels import paging
from dsquant.kernels.backends import backend_for
from dsquant.kernels.jobs import CHUNK_ELEMENTS, Job, Launch, Variant, regions
from dsquant.kernels.rules import Rule, Scalars
from dsquant.kernels.staging import Staged, gather

# A launch costs far more on a GPU than on a CPU, so its pieces are larger.
_GPU_CHUNK_ELEMENTS = 2**23


def quantize(values: torch.Tensor, codec: Codec, layout: Layout) -> Encoded:
    """Round to the nearest codes. Decoding and quantizing again gives the same bytes."""
    parts = _quantize(values.detach(), codec.bits, codec.signed, *_describe(layout))
    return Encoded(codec, layout, *parts)


def dequantize(encoded: Encoded) -> torch.Tensor:
    """The float32 values, in the layout's shape."""
    codec, layout, codes, scales = encoded
    values: torch.Tensor = _dequantize(codes, scales, codec.bits, codec.signed, *_describe(layout))
    return values


def update(
    rule: Rule, scalars: Scalars, step_seed: int, jobs: Sequence[Job], paged: bool = False
) -> list[tuple[list[int], Launch]] | None:
    """Decode, update and encode every job in place, with one launch per device and variant.

    If launches did all the work, they are returned, each with the positions of its jobs.
    """
    batches: dict[tuple[torch.device, Variant], list[int]] = defaultdict(list)
    copy_afterwards = []
    for position, job in enumerate(jobs):
        if job.weight.numel():
            codecs = tuple(moment.codec for moment in job.moments)
            dtypes = job.weight.dtype, job.grad.dtype
            variant = Variant(rule, *dtypes, codecs, job.layout.block_size, job.master_bits)
            if job.copy is not None:
                if getattr(backend_for(job.weight.device), "WRITES_COPIES", False):
                    variant = variant._replace(copy_dtype=job.copy.dtype)
                else:
                    copy_afterwards.append((job.copy, job.weight))
            batches[job.weight.device, variant].append(position)
    launches, repeatable = [], True
    for (device, variant), positions in batches.items():
        run = functools.partial(backend_for(device).update, variant, scalars, step_seed)
        batch = [jobs[position] for position in positions]
        parts = [(number, part) for number, job in enumerate(batch) for part in job.split_runs()]
        if paged and paging.applies_to(device):
            launch = paging.stream(device, [part for _, part in parts], run)
        else:
            launch = _update_in_place([part for _, part in parts], run)
        if launch and len(parts) > len(batch):
            offsets = [(n, part.grad.data_ptr() - batch[n].grad.data_ptr()) for n, part in parts]
            # With other strides, the next gradient's parts could lie elsewhere.
            dense = all(job.weight.is_contiguous() and job.grad.is_contiguous() for job in batch)
            launch = functools.partial(_launch_parts, launch, offsets) if dense else None
        if launch:
            launches.append((positions, launch))
        else:
            repeatable = False
    for copy, weight in copy_afterwards:
        copy.view(weight.shape).copy_(weight)
    return launches if repeatable and not copy_afterwards else None


def _launch_parts(
    launch: Launch, offsets: list[tuple[int, int]], scalars: Scalars, seed: int, grads: list[int]
) -> None:
    """`offsets` has, for each part, its job's number and where it starts in that job's gradient."""
    launch(scalars, seed, [grads[number] + offset for number, offset in offsets])


def _update_in_place(jobs: list[Job], run: Callable[[list[Job]], Launch | None]) -> Launch | None:
    """Tensors that are not contiguous pass through buffers of bounded size."""
    contiguous = []
    for job in jobs:
        if job.weight.is_contiguous() and job.grad.is_contiguous():
            contiguous.append(job)
            continue
        for region in regions(job.layout, _chunk_elements(job.weight)):
            with Staged() as staged:
                run([staged.add(job, region)])
    launch = run(contiguous) if contiguous else None
    return launch if len(contiguous) == len(jobs) else None


def _chunk_elements(tensor: torch.Tensor) -> int:
    return CHUNK_ELEMENTS if tensor.is_cpu else _GPU_CHUNK_ELEMENTS


def _describe(layout: Layout) -> tuple[list[int], int, int]:
    return list(layout.shape), layout.block_size, layout.row_dims


def check_encodable(values: torch.Tensor, signed: bool) -> None:
    least, most = torch.stack(values.aminmax()).float().tolist() if values.numel() else (0, 0)
    if not -torch.inf < least <= most < torch.inf:
        raise ConfigError("a state cannot hold values that are not finite")
    if least < 0 and not signed:
        raise ConfigError(f"an unsigned state cannot hold the negative value {least:g}")


# These two are operators so that torch.compile can trace through them.


@torch.library.custom_op("dsquant::quantize", mutates_args=())
def _quantize(
    values: torch.Tensor, bits: int, signed: bool, shape: list[int], block_size: int, row_dims: int
) -> tuple[torch.Tensor, torch.Tensor]:
    layout = Layout(tuple(shape), block_size, row_dims)
    if values.numel() != layout.rows * layout.cols:
        raise ConfigError(f"cannot quantize shape {tuple(values.shape)} as {layout.shape}")
    out = Encoded.zeros(Codec(bits, signed), layout, values.device)
    if values.numel():
        check_encodable(values, signed)
        backend = backend_for(values.device)
        if values.dtype == torch.float32 and values.is_contiguous():
            backend.quantize(values, out)
        else:
            for region in regions(layout, _chunk_elements(values)):
                part = gather(values, *region.span_in(layout))
                backend.quantize(part.float(), out.region(region))
    return out.codes, out.scales


@_quantize.register_fake
def _quantize_shapes(
    values: torch.Tensor, bits: int, signed: bool, shape: list[int], block_size: int, row_dims: int
) -> tuple[torch.Tensor, torch.Tensor]:
    layout = Layout(tuple(shape), block_size, row_dims)
    out = Encoded.zeros(Codec(bits, signed), layout, values.device)
    return out.codes, out.scales


@torch.library.custom_op("dsquant::dequantize", mutates_args=())
def _dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor,
    bits: int,
    signed: bool,
    shape: list[int],
    block_size: int,
    row_dims: int,
) -> torch.Tensor:
    out = torch.empty(shape, dtype=torch.float32, device=codes.device)
    if out.numel():
        layout = Layout(tuple(shape), block_size, row_dims)
        encoded = Encoded(Codec(bits, signed), layout, codes.contiguous(), scales.contiguous())
        backend_for(out.device).dequantize(encoded, out)
    return out


@_dequantize.register_fake
def _dequantize_shapes(
    codes: torch.Tensor,
    scales: torch.Tensor,
    bits: int,
    signed: bool,
    shape: list[int],
    block_size: int,
    row_dims: int,
) -> torch.Tensor:
    return codes.new_empty(shape, dtype=torch.float32)
