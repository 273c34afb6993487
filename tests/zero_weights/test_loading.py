"""transformers models that are loaded straight into ZeRO-3's partitions."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers

import dsquant
from tests.engines.zero_weight_jobs import (
    BLOCK,
    INT4,
    as_the_engine_casts,
    make_config,
    set_up,
    start,
    swap_files,
    zero_init,
)
from tests.hf import support as hf
from tests.nvme import needs_nvme
from tests.support import assert_identical, from_deepspeed

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


def generated(model):
    settings = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    output = model.generate(
        hf.TOKENS[:1], output_logits=True, return_dict_in_generate=True, **settings
    )
    return torch.stack(output.logits)


def streamed(folder, family, config):
    set_up()
    place, unpartitioned = dsquant.deepspeed.Partitioner(config), []

    def watching(model, name, parameter):
        whole = [param for param in model.parameters() if param.numel() and not param.is_meta]
        unpartitioned.append(len(whole))
        place(model, name, parameter)

    model = dsquant.load_model(folder / family, include="*", dtype=place.dtype, place=watching)
    assert set(unpartitioned) == {1}
    for param in model.parameters():
        assert param.ds_tensor.ds_numel == -(-param.ds_numel // dist.get_world_size())
    return model, dsquant.load_model(folder / family, include="*", dtype=place.dtype)


def generates(folder, dtype):
    config = make_config(dtype=dtype, offload=folder / "nvme", trains=True)
    config["train_batch_size"] = config["zero_optimization"]["stage3_max_live_parameters"] = "auto"
    model, whole = streamed(folder, "tied", config)
    engine = dsquant.deepspeed.inference_engine(model, config)
    assert swap_files(engine)
    whole = as_the_engine_casts(whole)
    assert torch.equal(generated(engine.module), generated(whole))
    with torch.inference_mode():
        assert torch.equal(generated(engine.module), generated(whole))
    decoded = hf.logits(dsquant.dequantize_weights(whole))
    torch.testing.assert_close(hf.logits(engine.module), decoded, rtol=0, atol=0.02)


@needs_nvme
@pytest.mark.parametrize(("count", "dtype"), [(1, "fp32"), (2, "bf16"), (1, "fp16")])
def test_a_model_is_loaded_into_its_partitions_and_generates(ranks, count, dtype, tmp_path):
    hf.tiny("tied").save_pretrained(tmp_path / "tied")
    ranks(count).run(generates, tmp_path, dtype)


def streamed_lora(folder, family, reentrant):
    import peft

    config, losses = make_config(offload=folder / "nvme", trains=True), []
    for model in streamed(folder, family, config):
        torch.manual_seed(2)
        settings = peft.LoraConfig(
            r=4, target_modules="all-linear", fan_in_fan_out=family == "gpt2"
        )
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model = peft.get_peft_model(model, settings).train()
        engine = start(model, make_config(2, trains=True) if losses else config)
        losses.append([])
        for _ in range(4):
            engine.backward(loss := engine(hf.TOKENS, labels=hf.TOKENS).loss)
            engine.step()
            losses[-1].append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert losses[0][-1] < 0.98 * losses[0][0]


@needs_nvme
@pytest.mark.parametrize(
    ("family", "reentrant"),
    [pytest.param("llama", False, marks=from_deepspeed("0.19.6")), ("gpt2", True)],
)
def test_lora_recomputes_activations_over_a_streamed_model(ranks, family, reentrant, tmp_path):
    hf.tiny(family).save_pretrained(tmp_path / family)
    ranks(2).run(streamed_lora, tmp_path, family, reentrant)


def from_pretrained(folder):
    set_up()
    expected = generated(
        as_the_engine_casts(dsquant.load_model(folder, include="*", dtype=torch.bfloat16))
    )
    for blocks in [{"dsquant": BLOCK}, {"weight_quantization": {"quantized_initialization": INT4}}]:
        config = make_config(offload=folder / "nvme", **blocks)
        in_force = transformers.integrations.HfDeepSpeedConfig(config)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        del in_force
        engine = start(model, config)
        assert torch.equal(generated(model), expected)
        swapped = [param for param in model.parameters() if param.ds_tensor.final_location]
        assert all(param.dsquant_layout for param in swapped)
        assert len(swap_files(engine)) == len(swapped) > 0


@needs_nvme
def test_transformers_own_zero_3_loading_leaves_nothing_unquantized(ranks, tmp_path):
    hf.tiny("tied", vocab_size=128).save_pretrained(tmp_path)
    ranks(2).run(from_pretrained, tmp_path)


def kept_in_float32(folder):
    set_up()
    (path := folder / "config.json").write_text(json.dumps(make_config("3", "fp16", trains=True)))
    place = dsquant.deepspeed.Partitioner(path)
    settings = {"include": "SelfAttention.q", "dtype": place.dtype}
    model = dsquant.load_model(folder / "t5", place=place, **settings)
    dsquant.deepspeed.inference_engine(model, path)
    name = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    with set_up().zero.GatheredParameters(model.get_parameter(name)):
        assert_identical(model.get_parameter(name).data, hf.tiny("t5").get_parameter(name).data)


@from_deepspeed("0.20.3")
def test_what_a_model_keeps_in_float32_is_not_rounded_on_the_way(ranks, tmp_path):
    hf.tiny("t5").save_pretrained(tmp_path / "t5")
    ranks(1).run(kept_in_float32, tmp_path)


def walks(depth):
    """How often a module is visited while a model is placed, and while an engine quantizes one."""
    set_up()
    from dsquant.deepspeed.weights import preparing

    visits = []

    class Counted(torch.nn.Sequential):
        def named_modules(self, *args, **kwargs):
            visits.append(self)
            return super().named_modules(*args, **kwargs)

    def build():
        return Counted(*(torch.nn.Linear(64, 64) for _ in range(depth)))

    model, place = dsquant.quantize_weights(build()), dsquant.deepspeed.Partitioner(make_config())
    for name, parameter in list(model.named_parameters()):
        place(model, name, parameter)
    preparing.flatten(dsquant.quantize_weights(build()), None)
    with zero_init(make_config()):
        model = build()
    preparing.quantize(model, preparing.choose(model, {"dsquant": BLOCK}, trains=False), None)
    return len(visits)


def test_the_walks_through_a_model_do_not_grow_with_its_layers(ranks):
    assert ranks(1).run(walks, 2) == ranks(1).run(walks, 6)
