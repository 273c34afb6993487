"""Quantized weights on real ranks, against the same quantized model in one piece."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.engines import fsdp_weight_jobs as jobs
from tests.support import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.torch_versions]


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        ("int4", ""),
        ("int4", "mixed"),
        ("int4", "alone"),
        ("int8", "hsdp offload"),
        ("mxfp4", "mixed"),
        ("nvfp4", ""),
    ],
)
def test_sharding_changes_no_output(ranks, format, kind):
    ranks(3).run(jobs.same_outputs_and_gradients, format, kind)


def test_the_all_gather_moves_packed_bytes(ranks):
    assert ranks(3).run(jobs.gathered_bytes, False) == [96 * 256 * 2] * 3
    assert ranks(3).run(jobs.gathered_bytes, True) == [96 * 256 * 9 // 16] * 3


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("format", "asynchronous"), [("int4", False), ("nvfp4", True)])
def test_checkpoints_reshard_bit_for_bit(ranks, tmp_path, format, asynchronous):
    ranks(3).run(jobs.save, tmp_path, format, asynchronous)
    ranks(2).run(jobs.load, tmp_path, format)
    state = jobs.build(format, seed=2).state_dict()
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert_identical(jobs.stored(state), jobs.stored(jobs.build(format).state_dict()))


def test_full_state_dicts_come_out_packed_and_go_in_either_way(ranks):
    ranks(3).run(jobs.full_state_dicts, "int4")


@pytest.mark.parametrize("quantized", [False, True])
def test_rank_0_can_broadcast_a_full_state_dict(ranks, quantized):
    assert ranks(3).run(jobs.broadcast_full_state_dict, quantized) == [quantized, False, False]


def test_lora_trains_as_it_does_unsharded(ranks):
    expected, _ = ranks(2).run(jobs.lora_losses, "none")
    assert expected[-1] < expected[0]
    for wrapper in ("fsdp2", "ddp"):
        for losses in ranks(2).run(jobs.lora_losses, wrapper):
            torch.testing.assert_close(losses, expected, rtol=1e-6, atol=0)


def test_what_cannot_stay_packed_is_said_on_every_rank(ranks):
    assert all("43 rows would cut the groups" in text for text in ranks(3).run(jobs.refusal, 0, 0))
    assert all("dimension 0 only" in text for text in ranks(3).run(jobs.refusal, 1, 1))
    ranks(3).run(jobs.fsdp1_warns)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_collectives_move_the_parts(ranks, format):
    ranks(3).run(jobs.collectives, format)
