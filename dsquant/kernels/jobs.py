"""The unit of work that backends take, and how to cut it into pieces of bounded size."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from dsquant.formats.state import Codec, Encoded, Layout, Region
from dsquant.kernels.noise import MASK
from dsquant.kernels.rules import Rule, Scalars

CHUNK_ELEMENTS = 2**18
GRAD_COLUMN = 6  # of Job.table_row()

# Repeats an update: launch(scalars, step seed, the address of each job's gradient). It keeps no
# tensor alive, except the host memory of paged state.
Launch = Callable[[Scalars, int, list[int]], None]


class Run(NamedTuple):
    """Rows of a shard that are also consecutive in the whole tensor. One view can hold them."""

    row: int
    rows: int
    origin: int


class Job(NamedTuple):
    """One tensor's update. Its moments share one layout, whose shape is the weight's."""

    weight: torch.Tensor
    grad: torch.Tensor
    moments: tuple[Encoded, ...]
    key: int  # 32 bits that set this tensor's noise apart from the others'
    origin: int  # global index of the first element
    row_stride: int  # growth of the global index from one row to the next
    correction: torch.Tensor | None = None  # the master weight's further bits
    # Receives a float32 weight's new value, rounded to the nearest 16-bit float. It is contiguous.
    copy: torch.Tensor | None = None
    runs: tuple[Run, ...] = ()  # if the global index jumps between rows; see `split_runs`
    # For a part of a job: that job's position in its list, and the part's offset in its gradient.
    part_of: int = 0
    grad_offset: int = 0
    bare_layout: Layout | None = None  # of a job that has no moments

    @property
    def is_contiguous(self) -> bool:
        return self.weight.is_contiguous() and self.grad.is_contiguous()

    @property
    def master_bits(self) -> int:
        return 16 + (0 if self.correction is None else 8 * self.correction.element_size())

    @property
    def layout(self) -> Layout:
        return self.bare_layout or self.moments[0].layout

    @property
    def state(self) -> list[torch.Tensor]:
        """The tensors that `map_state` changes."""
        scales = [moment.scales for moment in self.moments if moment.codec.quantized]
        correction = [] if self.correction is None else [self.correction]
        return [*(moment.codes for moment in self.moments), *scales, *correction]

    def table_row(self) -> list[int]:
        """The job as the integers that compiled kernels read, in this order."""
        layout = self.layout
        row = [layout.rows, layout.cols, self.key, self.origin & MASK, self.row_stride & MASK]
        row += (self.weight.data_ptr(), self.grad.data_ptr())
        row.append(0 if self.correction is None else self.correction.data_ptr())
        for moment in self.moments:
            row += (moment.codes.data_ptr(), moment.scales.data_ptr())
        return row

    def region(self, region: Region, weight: torch.Tensor, grad: torch.Tensor) -> "Job":
        """The job for `region` alone, given that part of the weight and the gradient."""
        origin = self.origin + region.row * self.row_stride + region.col
        moments = tuple(moment.region(region) for moment in self.moments)
        span = slice(*region.span_in(self.layout))
        correction, copy = (
            None if whole is None else whole.view(-1)[span].view(weight.shape)
            for whole in (self.correction, self.copy)
        )
        part = Job(weight, grad, moments, self.key, origin, self.row_stride, correction, copy)
        offset = self.grad_offset + span.start * grad.element_size()
        bare = self.bare_layout and Layout((region.rows, region.cols), self.layout.block_size)
        return part._replace(part_of=self.part_of, grad_offset=offset, bare_layout=bare)

    def split_runs(self) -> list["Job"]:
        """The same work as jobs without runs, which backends do not take."""
        jobs = []
        for row, rows, origin in self.runs:
            region = Region(row, rows, 0, self.layout.cols)
            span = region.span_in(self.layout)
            (weight,), (grad,) = views_of_span(self.weight, *span), views_of_span(self.grad, *span)
            jobs.append(self.region(region, weight, grad)._replace(origin=origin))
        return jobs or [self]

    def map_state(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Job":
        return self._replace(
            moments=tuple(moment.map(change) for moment in self.moments),
            correction=None if self.correction is None else change(self.correction),
        )


Update = Callable[[list[Job]], Launch | None]  # `Backend.update`, with all else filled in


class Variant(NamedTuple):
    """All that selects a compiled kernel. Shapes, rates and steps are not part of it."""

    rule: Rule
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    codecs: tuple[Codec, ...]
    block_size: int
    master_bits: int = 16
    copy_dtype: torch.dtype | None = None

    @property
    def settles(self) -> bool:
        """Whether the weight makes up for the first moment's rounding. 8 bits need no such help."""
        return self.rule.can_settle and self.codecs[0].bits == 4


class Backend(Protocol):
    """Every tensor that a backend is given is contiguous, not empty, and on one device."""

    NAME: str

    def quantize(self, values: torch.Tensor, out: Encoded) -> None: ...

    def dequantize(self, encoded: Encoded, out: torch.Tensor) -> None: ...

    def update(
        self, variant: Variant, scalars: Scalars, step_seed: int, jobs: Sequence[Job]
    ) -> Launch | None:
        """Update the jobs in place. Returns the launch, if later steps can repeat it."""


def regions(layout: Layout, most_elements: int = CHUNK_ELEMENTS) -> Iterator[Region]:
    """Cover a non-empty layout with regions of at most `most_elements`, a multiple of the block."""
    if layout.cols <= most_elements:
        rows = most_elements // layout.cols
        for row in range(0, layout.rows, rows):
            yield Region(row, min(rows, layout.rows - row), 0, layout.cols)
        return
    for row in range(layout.rows):
        for col in range(0, layout.cols, most_elements):
            yield Region(row, 1, col, min(most_elements, layout.cols - col))


def views_of_span(tensor: torch.Tensor, start: int, stop: int) -> Iterator[torch.Tensor]:
    """Views that hold elements `start` to `stop` of `tensor` in row-major order, at any stride."""
    if tensor.dim() <= 1 or tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    inner = tensor.numel() // tensor.shape[0]
    while start < stop:
        index, offset = divmod(start, inner)
        whole = 0 if offset else (stop - start) // inner
        length = whole * inner or min(inner - offset, stop - start)
        if whole:
            yield tensor[index : index + whole]
        else:
            yield from views_of_span(tensor[index], offset, offset + length)
        start += length
