"""Applying a function to whole matrices that are spread over ranks, each on one rank only.

An all-to-all brings a matrix's pieces to its owner, and a second takes the result back. Replicas
then all-gather their results. Values pass through bfloat16 even if they stay on their rank, so the
outcome does not depend on the sharding.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from dsquant.fsdp.whole_matrices import Ranks
from dsquant.optim.matrices import schedule
from dsquant.optim.matrices.schedule import Piece, Round, Stack

Function = Callable[[torch.Tensor], torch.Tensor]
Parts = Sequence[torch.Tensor]  # this rank's elements of each stack, flat


def map_matrices(function: Function, parts: Parts, stacks: tuple[Stack, ...], ranks: Ranks) -> None:
    """Replace each matrix by `function` of it, in place. All of `ranks` must call this together."""
    shard = ranks.shards.rank() if ranks.shards else 0
    replica, replicas = (ranks.replicas.rank(), ranks.replicas.size()) if ranks.replicas else (0, 1)
    plan = schedule.plan(stacks, shard, replica, replicas)
    for each in plan.rounds:
        _run_round(function, parts, each, ranks)
    if replicas > 1:
        _share_results(parts, plan.results, replica, ranks)


def _run_round(function: Function, parts: Parts, this: Round, ranks: Ranks) -> None:
    sent = [piece for pieces in this.sent for piece in pieces]
    outgoing = list(map(_length, this.sent))
    arriving = sorted((piece for m in this.owned for piece in m.pieces), key=lambda p: p.shard)
    incoming = [0] * len(outgoing)
    for piece in arriving:
        incoming[piece.shard] += piece.length

    own = gathered = _pack(parts, sent, sum(outgoing), ranks.device)
    if not this.is_local:
        gathered = own.new_empty(sum(incoming))
        dist.all_to_all_single(gathered, own, incoming, outgoing, ranks.shards)
    slots = dict(zip(arriving, _slots(gathered, arriving), strict=True))
    for matrix in this.owned:
        pieces = [slots[piece] for piece in matrix.pieces]
        result = function(torch.cat(pieces).view(matrix.rows, matrix.cols)).reshape(-1)
        torch._foreach_copy_(pieces, _slots(result, matrix.pieces))
        del result  # before the next matrix needs the room
    if not this.is_local:
        dist.all_to_all_single(own, gathered, outgoing, incoming, ranks.shards)
    _unpack(own, parts, sent)


def _share_results(parts: Parts, results: list[list[Piece]], replica: int, ranks: Ranks) -> None:
    if not (longest := max(map(_length, results))):
        return
    own = _pack(parts, results[replica], longest, ranks.device)
    shared = own.new_empty(len(results), longest)
    dist.all_gather_into_tensor(shared.view(-1), own, ranks.replicas)
    for other, pieces in enumerate(results):
        if other != replica:
            _unpack(shared[other], parts, pieces)


def _length(pieces: Sequence[Piece]) -> int:
    return sum(piece.length for piece in pieces)


def _slots(buffer: torch.Tensor, pieces: Sequence[Piece]) -> tuple[torch.Tensor, ...]:
    return buffer[: _length(pieces)].split_with_sizes([piece.length for piece in pieces])


def _pack(parts: Parts, pieces: Sequence[Piece], size: int, device: torch.device) -> torch.Tensor:
    buffer = torch.empty(size, dtype=torch.bfloat16, device=device)
    for piece, slot in zip(pieces, _slots(buffer, pieces), strict=True):
        slot.copy_(parts[piece.stack].narrow(0, piece.start, piece.length))
    return buffer


def _unpack(buffer: torch.Tensor, parts: Parts, pieces: Sequence[Piece]) -> None:
    for piece, slot in zip(pieces, _slots(buffer, pieces), strict=True):
        parts[piece.stack].narrow(0, piece.start, piece.length).copy_(slot)
