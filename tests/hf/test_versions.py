"""Each feature works on the installed transformers, or names the version that it needs.

`make test-all` also runs this on 4.57, so it imports only what dsquant exports.
"""

import pytest
import torch
import transformers
from packaging.version import Version

import dsquant
from dsquant import DSQuantError, cli
from tests.hf.support import FAMILIES, TOKENS, logits, save_with_tokenizer, tiny
from tests.support import assert_identical

pytestmark = pytest.mark.transformers_versions

LOADS_MODELS = Version(transformers.__version__) >= Version("5.1")
loads_models = pytest.mark.skipif(not LOADS_MODELS, reason="refused, as another test shows")


def test_loading_models_is_refused_by_name_below_its_floor(tmp_path, monkeypatch, capsys):
    model = tiny("llama")  # first, since transformers replaces its own module as it loads
    if LOADS_MODELS:
        monkeypatch.setattr("transformers.__version__", "5.0.0")
    cure = "needs transformers 5.1 or later, not .* pip install 'transformers>=5.1'"
    with pytest.raises(DSQuantError, match=f"dsquant.load_model {cure}"):
        dsquant.load_model(tmp_path)
    with pytest.raises(DSQuantError, match=f"dsquant.save_model {cure}"):
        dsquant.save_model(model, tmp_path)
    assert cli.main(["train"]) == 2
    assert "dsquant train needs transformers 5.1" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_over_quantize_weights(family):
    import peft

    model = peft.get_peft_model(dsquant.quantize_weights(tiny(family)), peft.LoraConfig())
    optimizer = dsquant.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
    losses = []
    for _ in range(4):
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]


@loads_models
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_loads_and_saves(tmp_path, family):
    model = tiny(family)
    model.save_pretrained(tmp_path / "plain")
    whole = type(model).from_pretrained(tmp_path / "plain", dtype=torch.float16)
    loaded = dsquant.load_model(tmp_path / "plain", dtype=torch.float16)
    assert_identical(logits(loaded), logits(dsquant.quantize_weights(whole)))
    dsquant.save_model(loaded, tmp_path / "packed")
    assert_identical(logits(dsquant.load_model(tmp_path / "packed")), logits(loaded))


@loads_models
def test_the_commands_run(tmp_path, capsys):
    save_with_tokenizer(tiny("llama"), plain := tmp_path / "plain")
    packed = tmp_path / "packed"
    for command, printed in [
        (f"quantize --model {plain} --output {packed}", "Quantized 7 weights"),
        (f"generate --model {packed} --prompt w3 --chat --max-new-tokens 2", "w"),
        (f"plan --model {plain} --gpu-memory 80GB", "LlamaForCausalLM"),
    ]:
        assert cli.main(command.split()) == 0
        assert printed in capsys.readouterr().out


@loads_models
def test_a_foreign_mixture_trains_and_is_exported(tmp_path):
    from tests.experts import support as experts
    from tests.foreign.support import write

    base = dsquant.load_model(write("gptq", tmp_path / "gptq"), dtype=torch.float32)
    assert len(experts.packed_bytes(base)) == 6
    model = experts.with_lora(base)
    model(experts.TOKENS, labels=experts.TOKENS).loss.backward()
    assert all(param.grad.any() for param in model.parameters() if param.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    dsquant.export_model(tmp_path / "gptq", tmp_path / "out", adapter=tmp_path / "adapter")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").float()
    expected = experts.logits(model)
    assert (experts.logits(exported) - expected).norm() < 0.03 * expected.norm()
