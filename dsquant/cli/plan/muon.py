"""The temporaries of Muon's step, for the hidden matrices that it takes in one go."""

from collections.abc import Sequence

from dsquant.cli.plan.job import BF16, FP32, Job
from dsquant.hf.shapes import Weight
from dsquant.optim.matrices.schedule import BUCKET_ELEMENTS, Stack

PRODUCTS = BF16  # on a GPU


def orthogonalizing(job: Job, weights: Sequence[Weight]) -> int:
    """On the GPU: what a rank sends and gathers in one round, and the work on one matrix."""
    if not (matrices := _matrices(job, weights)):
        return 0
    largest = max(rows * cols for rows, cols in matrices)
    exchanged = max(largest, min(BUCKET_ELEMENTS, _share(job, weights)))
    # The matrix, its last two iterates, and two matrices of the Gram matrix's size.
    work = max((BF16 + 2 * PRODUCTS) * r * c + 2 * PRODUCTS * min(r, c) ** 2 for r, c in matrices)
    return BF16 * exchanged * min(job.ranks, 2) + work


def directions(job: Job, weights: Sequence[Weight]) -> int:
    """Beside FSDP2's shards: a bucket's buffer. Under ZeRO the gradients serve as that."""
    if not (matrices := _matrices(job, weights)):
        return 0
    stacks = (job.share(weight.numel) for weight in weights if job.is_muons(weight))
    bucket = max(BUCKET_ELEMENTS, *stacks, *(rows * cols for rows, cols in matrices))
    return FP32 * min(bucket, _share(job, weights))


def _matrices(job: Job, weights: Sequence[Weight]) -> set[tuple[int, int]]:
    stacks = (Stack.of(weight.shape, ()) for weight in weights if job.is_muons(weight))
    return {(stack.rows, stack.cols) for stack in stacks}


def _share(job: Job, weights: Sequence[Weight]) -> int:
    return job.share(sum(weight.numel for weight in weights if job.is_muons(weight)))
