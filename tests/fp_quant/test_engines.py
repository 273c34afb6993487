"""FP-Quant's layers and the FP4 formats on two real ranks, against one process."""

import pytest

import dsquant
from tests.fp_quant import engine_jobs as jobs
from tests.fp_quant.oracles import MASTER, MX, PSEUDO, QUEST
from tests.hf.support import tiny
from tests.nvme import needs_nvme

pytestmark = pytest.mark.slow

MXFP4_BACKWARD = QUEST | MASTER | {"backward_dtype": "mxfp4"}
MXFP8_BACKWARD = MX | MASTER | {"backward_dtype": "mxfp8"}


def with_lora(fields):
    return not fields.get("store_master_weights")


@pytest.mark.parametrize("fields", [MXFP4_BACKWARD, {}, QUEST | PSEUDO])
def test_fsdp2_trains_as_one_process_and_resumes_exactly(ranks, fields, tmp_path):
    ranks(2).run(jobs.fsdp_trains_and_resumes, fields, with_lora(fields), tmp_path)


@pytest.mark.parametrize("fields", [{}, MX | PSEUDO])
def test_fsdp2_takes_and_gives_fp_quants_keys(ranks, fields):
    ranks(2).run(jobs.fsdp_exchanges_whole_checkpoints, fields)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fields", "stage"), [(MXFP4_BACKWARD, 3), (MXFP8_BACKWARD, 2), ({}, 2), (PSEUDO, 3)]
)
def test_zero_trains_as_one_process_and_resumes_exactly(ranks, fields, stage, tmp_path):
    ranks(2).run(jobs.zero_trains_and_resumes, fields, with_lora(fields), stage, None, tmp_path)


def test_zero3_quantizes_as_its_config_says(ranks):
    ranks(2).run(jobs.zero_quantizes_by_its_config, {"format": "mxfp4", "activations": True})


@pytest.mark.parametrize("fields", [{}, MASTER])
def test_zero3_partitions_a_folder_as_it_loads(ranks, fields, tmp_path):
    dsquant.save_model(dsquant.to_fp_quant(tiny("llama"), fields), tmp_path)
    ranks(2).run(jobs.zero_streams_a_folder, tmp_path)


def test_ranks_agree_on_the_global_scales(ranks):
    assert ranks(2).run(jobs.calibrate_on_unlike_data) == [2688 / 8] * 2


@needs_nvme
@pytest.mark.parametrize("fields", [{"format": "nvfp4"}, QUEST])
def test_packed_layers_swap_to_nvme(ranks, fields, tmp_path):
    *packed, embedding = ranks(2).run(jobs.zero_swaps, fields, tmp_path)[0]
    assert len(packed) == 5
    assert max(packed) < 0.33 * embedding


@needs_nvme
def test_lora_trains_over_layers_on_nvme(ranks, tmp_path):
    ranks(2).run(jobs.zero_trains_and_resumes, {}, True, 3, tmp_path / "nvme", tmp_path / "saved")
