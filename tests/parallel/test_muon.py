"""Muon trains under Ulysses, whose ranks hold whole replicas, and refuses other parallelisms."""

import pytest

from dsquant import DSQuantError
from tests.parallel import jobs
from tests.parallel.jobs import AutoEP, AutoTP, Megatron, MoELayers, Pipeline, Ulysses
from tests.support import deepspeed_has

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]
MUON = {"optimizer": {"type": "DSQuantMuon", "params": {"lr": 0.01}}}


def refuses_each():
    words = {AutoTP: "Tensor", Megatron: "Tensor", Pipeline: "pipeline", MoELayers: "expert"}
    words |= {AutoEP: "expert"} if deepspeed_has("0.19.6") else {}
    for job, word in words.items():
        with pytest.raises(DSQuantError, match=f"Muon cannot train .*{word} parallelism"):
            job(config=MUON).start()


def test_what_slices_or_scatters_the_matrices_is_refused(parallel_ranks):
    parallel_ranks(2).run(refuses_each)


@pytest.mark.exhaustive
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_ulysses(parallel_ranks, tmp_path, stage):
    runs = parallel_ranks(2).run(jobs.trained_and_resumed, Ulysses(stage, config=MUON), 8, tmp_path)
    losses, weights = zip(*jobs.assert_resumed_exactly(runs), strict=True)
    differ, compared = jobs.drifted(weights)
    assert (differ, compared > 0) == ([], True)
    assert losses[0][-1] < losses[0][0] - 0.1
