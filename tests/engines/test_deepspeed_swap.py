"""Optimizer offload to NVMe, against the same job offloaded to the CPU."""

import pytest

from tests.engines.deepspeed_jobs import train
from tests.engines.swap_jobs import everything, make_config, start, swap_files
from tests.nvme import needs_nvme
from tests.support import assert_identical

pytestmark = [pytest.mark.slow, needs_nvme]


def swapped_and_resumed(folder, bits, **options):
    in_memory = start(make_config(**options), bits)
    losses = train(in_memory, range(6))

    engine = start(make_config(folder, **options), bits)
    assert train(engine, range(4)) == losses[:8]
    engine.save_checkpoint(folder / "saved")

    resumed = start(make_config(folder, **options), bits, seed=2)
    for file in swap_files(resumed):
        file.unlink()
    resumed.load_checkpoint(folder / "saved")
    for running in (resumed, engine):
        assert train(running, range(4, 6)) == losses[8:]
        assert_identical(everything(running), everything(in_memory))
        assert len(swap_files(running, "*.state.swp")) == 4
        assert len(running.basic_optimizer.state) == 6
    return engine.skipped_steps


@pytest.mark.parametrize(
    ("count", "bits", "options"),
    [
        (1, (8, 8, 8), {"pipeline": "plain", "dtype": "fp32"}),
        (1, (4, 8, 32), {"pipeline": "read", "name": "AdEMAMix"}),
        (1, (8, 4, 8), {"pipeline": "write", "dtype": "fp16"}),
        (1, (8, 8, 8), {"weights": True, "dtype": "fp32", "fast_init": True}),
        (2, (8, 32, 4), {"name": "AdEMAMix", "dtype": "fp16"}),
        (2, (4, 8, 8), {"pipeline": "plain", "weights": True}),
    ],
    ids=str,
)
def test_it_equals_cpu_offload_and_resumes_bit_for_bit(ranks, tmp_path, count, bits, options):
    skipped = ranks(count).run(swapped_and_resumed, tmp_path, bits, **options)[0]
    assert (0 < skipped < 4) == (options.get("dtype") == "fp16"), skipped
