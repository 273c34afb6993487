"""A format that dsquant has never seen works everywhere: see seven_levels.py."""

import contextlib
from pathlib import Path
from unittest import mock

import pytest

from dsquant import DSQuantError, load_model, quantize_weights, save_model
from dsquant.formats.packing import FORMATS
from dsquant.kernels import reference
from dsquant.observers import MinMaxObserver
from tests.engines import fsdp_weight_jobs
from tests.engines import zero_weight_jobs as zero
from tests.hf.support import TOKENS, logits, tiny
from tests.support import assert_identical


@contextlib.contextmanager
def listed():
    """As if the module lay in kernels/reference/, and the class were in FORMATS."""
    with (
        mock.patch.object(reference, "__path__", [*reference.__path__, str(Path(__file__).parent)]),
        mock.patch.dict(FORMATS, seven=("tests.formats.seven_levels", "SevenLevels")),
    ):
        yield


@listed()
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_quantizes_calibrates_saves_and_loads(tmp_path, family):
    def error(model):
        return (logits(model) - logits(tiny(family))).square().mean()

    tiny(family).save_pretrained(tmp_path / "plain")
    plain = quantize_weights(tiny(family), "seven")
    assert_identical(logits(load_model(tmp_path / "plain", "seven")), logits(plain))
    assert 0 < error(quantize_weights(tiny(family), "seven", calibration=[TOKENS])) < error(plain)
    calibrated = load_model(tmp_path / "plain", "seven", calibration=[TOKENS])
    assert error(calibrated) < error(plain)
    save_model(calibrated, tmp_path / "packed")
    assert_identical(logits(load_model(tmp_path / "packed")), logits(calibrated))


@listed()
def test_what_cannot_choose_its_ranges_is_refused():
    with pytest.raises(DSQuantError, match="seven ignores ranges"):
        quantize_weights(tiny("llama"), "seven", takes_ranges=False, calibration=[TOKENS])
    with pytest.raises(DSQuantError, match="no observer but the class MSEObserver"):
        quantize_weights(tiny("llama"), "seven", observer=MinMaxObserver)


@listed()
def shard_and_resume(folder):
    fsdp_weight_jobs.same_outputs_and_gradients("seven", "")
    fsdp_weight_jobs.save(folder, "seven", False)
    fsdp_weight_jobs.load(folder, "seven")
    expected = zero.logits(zero.quantized(format="seven"))
    config = zero.make_config(dsquant={"weights": {"format": "seven", "include": "*"}})
    model = zero.Network().bfloat16().requires_grad_(False)
    zero.assert_runs_like(zero.start(model, config), expected)


@pytest.mark.slow
def test_it_shards_under_fsdp2_and_zero3(ranks, tmp_path):
    ranks(2).run(shard_and_resume, tmp_path)
