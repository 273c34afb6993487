"""The kernels' entry points: tensors of any shape and stride in, contiguous work out."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from dsquant.errors import ConfigError
from dsquant.formats.state import Codec, Encoded, Layout, Region
from dsquant.kernels import paging, staging
from dsquant.kernels.backends import backend_for
from dsquant.kernels.jobs import CHUNK_ELEMENTS, Job, Launch, Update, Variant, regions
from dsquant.kernels.rules import Rule, Scalars

# A launch costs far more on a GPU than on a CPU, so its pieces are larger.
_GPU_CHUNK_ELEMENTS = 2**23


def quantize(values: torch.Tensor, codec: Codec, layout: Layout) -> Encoded:
    """Round to the nearest codes. Decoding and quantizing again gives the same bytes."""
    return Encoded(codec, layout, *_quantize(values.detach(), _as_integers(codec, layout)))


def dequantize(encoded: Encoded) -> torch.Tensor:
    """The float32 values, in the layout's shape."""
    codec, layout, codes, scales = encoded
    return _dequantize(codes, scales, _as_integers(codec, layout))  # type: ignore[no-any-return]


def update(
    rule: Rule, scalars: Scalars, step_seed: int, jobs: Sequence[Job], paged: bool = False
) -> Launch | None:
    """Decode, update and encode every job in place, with one launch per device and variant.

    With `paged`, the state is on the host and is streamed through the weights' device. Returns a
    function that repeats the update, if the backend has launches and all tensors are contiguous.
    """
    batches: dict[tuple[torch.device, Variant], list[Job]] = defaultdict(list)
    for position, job in enumerate(jobs):
        if job.weight.numel():
            dtypes, copy = (job.weight.dtype, job.grad.dtype), getattr(job.copy, "dtype", None)
            codecs = tuple(moment.codec for moment in job.moments)
            variant = Variant(rule, *dtypes, codecs, job.layout.block_size, job.master_bits, copy)
            batches[job.weight.device, variant] += job._replace(part_of=position).split_runs()
    launches = []
    for (device, variant), parts in batches.items():
        run = functools.partial(_launch, variant, scalars, step_seed)
        streams = paged and paging.applies_to(device)
        launches.append(paging.stream(device, parts, run) if streams else _in_place(parts, run))

    def repeat(scalars: Scalars, step_seed: int, grads: list[int]) -> None:
        for launch in filter(None, launches):
            launch(scalars, step_seed, grads)

    return repeat if all(launches) and all(job.is_contiguous for job in jobs) else None


def _launch(variant: Variant, scalars: Scalars, step_seed: int, parts: list[Job]) -> Launch | None:
    """Run the backend on parts of jobs. The result takes the gradients of the whole jobs."""
    launch = backend_for(parts[0].weight.device).update(variant, scalars, step_seed, parts)
    if launch is None:
        return None
    places = [(part.part_of, part.grad_offset) for part in parts]
    return lambda scalars, seed, grads: launch(scalars, seed, [grads[n] + at for n, at in places])


def _in_place(jobs: list[Job], run: Update) -> Launch | None:
    """Tensors that are not contiguous pass through buffers of bounded size."""
    for job in jobs:
        for region in () if job.is_contiguous else _chunks(job.layout, job.weight):
            staging.update_regions(run, [(job, region)])
    contiguous = [job for job in jobs if job.is_contiguous]
    return run(contiguous) if contiguous else None


def _chunks(layout: Layout, like: torch.Tensor) -> Iterator[Region]:
    return regions(layout, CHUNK_ELEMENTS if like.is_cpu else _GPU_CHUNK_ELEMENTS)


def check_encodable(values: torch.Tensor, signed: bool) -> None:
    least, most = torch.stack(values.aminmax()).float().tolist() if values.numel() else (0, 0)
    if not -torch.inf < least <= most < torch.inf:
        raise ConfigError("a state cannot hold values that are not finite")
    if least < 0 and not signed:
        raise ConfigError(f"an unsigned state cannot hold the negative value {least:g}")


# These are operators so that torch.compile can trace through them. An operator takes only tensors
# and numbers, so the codec and the layout travel as a list of integers.


def _as_integers(codec: Codec, layout: Layout) -> list[int]:
    return [codec.bits, int(codec.signed), layout.block_size, layout.row_dims, *layout.shape]


def _from_integers(form: list[int]) -> tuple[Codec, Layout]:
    bits, signed, block_size, row_dims, *shape = form
    return Codec(bits, bool(signed)), Layout(tuple(shape), block_size, row_dims)


@torch.library.custom_op("dsquant::quantize", mutates_args=())
def _quantize(values: torch.Tensor, form: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    codec, layout = _from_integers(form)
    if values.numel() != layout.rows * layout.cols:
        raise ConfigError(f"cannot quantize shape {tuple(values.shape)} as {layout.shape}")
    out = Encoded.zeros(codec, layout, values.device)
    if values.numel():
        check_encodable(values, codec.signed)
        backend = backend_for(values.device)
        if values.dtype == torch.float32 and values.is_contiguous():
            backend.quantize(values, out)
        else:
            for region in _chunks(layout, values):
                part = staging.gather(values, *region.span_in(layout))
                backend.quantize(part.float(), out.region(region))
    return out.codes, out.scales


@torch.library.custom_op("dsquant::dequantize", mutates_args=())
def _dequantize(codes: torch.Tensor, scales: torch.Tensor, form: list[int]) -> torch.Tensor:
    encoded = Encoded(*_from_integers(form), codes.contiguous(), scales.contiguous())
    out = codes.new_empty(encoded.layout.shape, dtype=torch.float32)
    if out.numel():
        backend_for(out.device).dequantize(encoded, out)
    return out


_quantize.register_fake(lambda x, form: Encoded.zeros(*_from_integers(form), x.device)[2:])
_dequantize.register_fake(
    lambda codes, _, form: codes.new_empty(_from_integers(form)[1].shape, dtype=torch.float32)
)
