"""Exports, opened by transformers and compared with what peft computes."""

import json
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

import dsquant
from dsquant import DSQuantError, cli
from dsquant.hf import lora, models, saving
from dsquant.hf.model_reader import ModelReader
from dsquant.weights.settings import WeightSettings
from tests.experts import support as experts
from tests.experts.support import STACKS, decoded_twin, logits, packed_bytes
from tests.foreign import support as foreign
from tests.hf.support import rewrite, save_with_tokenizer, tiny, with_stored_transposes
from tests.nvme import file_size_limit
from tests.recipes.commands import error_of, summary
from tests.support import ROOT, assert_identical

CT = "compressed-tensors"


def saved(family, folder):
    model = (
        experts.tiny(family) if family in experts.FAMILIES else tiny(family, attention_bias=True)
    )
    save_with_tokenizer(model.bfloat16(), folder)
    return folder


def adapted(base, folder, **settings):
    """Saves random adapters, and gives the weights as peft merges them in float32."""
    torch.manual_seed(2)
    settings = peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | settings)
    model = peft.get_peft_model(decoded_twin(base).float(), settings)
    for parameter in model.parameters():
        parameter.data += 0.01 * parameter.requires_grad
    model.save_pretrained(folder)
    return model


def opened(folder, **options):
    """By transformers, with every weight decoded."""
    if "quantization_config" in json.loads((folder / "config.json").read_text()):
        options["quantization_config"] = transformers.CompressedTensorsConfig(dequantize=True)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def error_in(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "bias": "all"}),
        ("llama", {"target_modules": ["q_proj"], "use_dora": True}),
        ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("tied", {"target_modules": ["embed_tokens", "up_proj"], "alpha_pattern": {"up_proj": 3}}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("qwen3", {"target_modules": [], "target_parameters": STACKS}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_bf16_is_the_adapted_model(family, settings, tmp_path):
    base = dsquant.load_model(saved(family, tmp_path / "plain"))
    dsquant.save_model(base, tmp_path / "base")
    model = adapted(base, tmp_path / "adapter", **settings)
    dsquant.export_model(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "adapter")
    exported, expected = opened(tmp_path / "out"), logits(model.eval())
    assert exported.dtype == torch.bfloat16
    assert exported.config.tie_word_embeddings == (family == "gpt2")
    if family != "tied":  # where peft's merge changes both sides
        merged = model.merge_and_unload().state_dict()
        torch.testing.assert_close(
            exported.state_dict(), merged, check_dtype=False, rtol=2**-8, atol=1e-6
        )
    assert error_in(logits(exported.float()), expected) < 0.1 * error_in(logits(base), expected)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("tied", {"format": "int4_zp", "exclude": "mlp"}),
        ("llama", {"format": "int8_zp", "group_size": 32}),
        ("llama", {"format": "mxfp4"}),
        ("mixtral", {"format": "int4_zp", "symmetric": True}),
        ("qwen3", {"format": "int8_zp", "symmetric": True}),
    ],
)
def test_the_bytes_that_were_trained_on_are_served(family, settings, tmp_path):
    plain, adapter, out = saved(family, tmp_path / "plain"), tmp_path / "adapter", tmp_path / "out"
    base = dsquant.load_model(plain, **settings)
    expected = logits(adapted(base, adapter, target_modules=["q_proj"]).eval())
    lora.describe_base(adapter, WeightSettings(**settings), torch.bfloat16)
    dsquant.export_model(plain, out, CT, adapter=adapter, merge=False)
    assert_identical(packed_bytes(dsquant.load_model(out)), packed_bytes(base))
    theirs = opened(out)
    assert_identical(theirs.state_dict(), decoded_twin(base).state_dict())
    served = peft.PeftModel.from_pretrained(theirs.float(), out / "adapter")
    torch.testing.assert_close(logits(served), expected)
    compressed = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_identical(logits(compressed), logits(decoded_twin(base)))


def test_gptq_keeps_its_bytes_and_its_float16_scales(tmp_path):
    base = dsquant.load_model(foreign.write("gptq", tmp_path / "gptq"))
    dsquant.export_model(tmp_path / "gptq", tmp_path / "out", CT)
    assert_identical(opened(tmp_path / "out").state_dict(), decoded_twin(base).state_dict())


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_merged_weights_are_rounded_to_8_bits_unless_a_format_is_named(family, tmp_path, caplog):
    plain, adapter = saved(family, tmp_path / "plain"), tmp_path / "adapter"
    model = adapted(dsquant.load_model(plain, None), adapter, target_modules="all-linear")
    merged, errors = model.merge_and_unload().state_dict(), {}
    calibrated = {"format": "int4_zp", "calibration": [experts.TOKENS]}
    for name, settings in {"8": {}, "4": {"format": "int4_zp"}, "fitted": calibrated}.items():
        dsquant.export_model(plain, tmp_path / name, CT, adapter=adapter, **settings)
        state = opened(tmp_path / name).state_dict()
        errors[name] = max(
            error_in(state[key], value) for key, value in merged.items() if value.any()
        )
        assert ("can lose most" in caplog.text) == bool(settings)
    assert errors["8"] < 0.01 < errors["4"] < 0.13
    assert errors["4"] != errors["fitted"] < 0.13


def stored(folder):
    files = folder.glob("*.safetensors")
    return {
        key: value for file in files for key, value in safetensors.torch.load_file(file).items()
    }


def test_files_that_older_versions_read_are_kept_as_they_are(tmp_path):
    plain, out = saved("llama", tmp_path / "plain"), tmp_path / "out"
    config = json.loads((plain / "config.json").read_text()) | {"rope_theta": 5e5}
    del config["rope_parameters"]
    (plain / "config.json").write_text(json.dumps(config))
    (plain / "preprocessor_config.json").write_text("{ }")
    dsquant.export_model(plain, out)
    assert json.loads((out / "config.json").read_text()) == config | {"torch_dtype": "bfloat16"}
    for file in set(plain.iterdir()) - {plain / "config.json", plain / "model.safetensors"}:
        assert (out / file.name).read_bytes() == file.read_bytes()


def test_stacks_that_are_stored_transposed_stay_so(tmp_path):
    with_stored_transposes(tmp_path / "plain")
    dsquant.export_model(tmp_path / "plain", tmp_path / "out")
    assert_identical(stored(tmp_path / "out"), stored(tmp_path / "plain"))


def test_a_vision_tower_keeps_its_names_and_its_floats(tmp_path):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = sizes | {"vocab_size": 50, "num_key_value_heads": 1, "head_dim": 32}
    vision = sizes | {"image_size": 28, "patch_size": 14, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path)
    as_on_the_hub = "vision_tower.", "vision_tower.vision_model."
    rewrite(tmp_path, lambda old: {key.replace(*as_on_the_hub): old[key] for key in old})
    dsquant.export_model(tmp_path, tmp_path / "out", CT)
    ours, tower = (
        stored(tmp_path / "out"),
        {k: v for k, v in stored(tmp_path).items() if "vision" in k},
    )
    assert_identical({key: ours[key] for key in tower}, tower)
    compressed = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert error_in(logits(compressed), logits(opened(tmp_path)).float()) < 0.05


def test_the_recipes_adapters_on_the_language_model_of_a_larger_one(tmp_path):
    text = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    text |= {"layer_types": ["full_attention"], "num_attention_heads": 4}
    vision = {
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path)
    base = models.load_causal(str(tmp_path), format=None)
    expected = logits(adapted(base, tmp_path / "adapter", target_modules="all-linear").eval())
    lora.describe_base(tmp_path / "adapter", None, torch.bfloat16)
    dsquant.export_model(tmp_path, tmp_path / "out", adapter=tmp_path / "adapter")
    assert error_in(logits(opened(tmp_path / "out").float()), expected) < 0.02


def test_float16_scales_do_not_narrow_a_bfloat16_model(tmp_path):
    def large_norm(tensors):
        tensors["model.norm.weight"] = torch.full([64], 1e5, dtype=torch.bfloat16)

    config = foreign.write("gptq", tmp_path, large_norm) / "config.json"
    config.write_text(config.read_text().replace('"float16"', '"bfloat16"'))
    dsquant.export_model(tmp_path, tmp_path / "out", CT)
    assert logits(opened(tmp_path / "out")).isfinite().all()


def test_one_tensor_is_held_at_a_time(tmp_path, monkeypatch):
    plain, read, written = saved("mixtral", tmp_path / "plain"), ModelReader.read, []

    def counting(reader, *arguments):
        assert all(weight.is_meta for weight in reader.model.parameters())
        written.append(len(list((tmp_path / "out").glob("*.safetensors"))))
        return read(reader, *arguments)

    monkeypatch.setattr(ModelReader, "read", counting)
    monkeypatch.setattr(saving, "_SHARD_BYTES", 20_000)
    dsquant.export_model(plain, tmp_path / "out")
    assert written[-1] > 20
    assert_identical(opened(tmp_path / "out").state_dict(), opened(plain).state_dict())


@pytest.mark.parametrize(
    ("family", "to", "settings", "message"),
    [
        ("llama", "gguf", {}, "unknown target 'gguf'"),
        ("llama", "bf16", {"format": "int4_zp"}, "bf16 is not quantized"),
        ("llama", "bf16", {"merge": False}, "no adapter"),
        ("llama", "bf16", {"adapter": "nowhere"}, "adapter_config.json is missing"),
        ("llama", CT, {"group_size": 32}, "need a format"),
        ("llama", CT, {"format": "int4"}, "Did you mean 'int4_zp'"),
        ("llama", CT, {"format": "int4_zp", "group_size": 16}, "vLLM takes"),
        ("llama", CT, {"format": "int4_zp", "group_size": 128}, "q_proj: group_size=128"),
        ("mixtral", CT, {"format": "int4_zp", "symmetric": False}, "only as symmetric integers"),
        ("mixtral", CT, {"exclude": "down_proj"}, "cannot be excluded"),
        ("llama", CT, {"exclude": "v_proj"}, "exclude both or neither"),
        ("gpt_oss", CT, {}, "as one stack"),
        ("gpt2", CT, {}, "no Linear"),
    ],
)
def test_refusals_leave_nothing_behind(family, to, settings, message, tmp_path):
    with pytest.raises(DSQuantError, match=message):
        dsquant.export_model(saved(family, tmp_path / "plain"), tmp_path / "out", to, **settings)
    assert not (tmp_path / "out").exists()


def test_adapters_and_folders_that_do_not_fit(tmp_path):
    plain, adapter, out = saved("llama", tmp_path / "plain"), tmp_path / "adapter", tmp_path / "out"
    base = dsquant.load_model(plain)
    adapted(base, adapter, target_modules=["q_proj"], lora_bias=True)
    with pytest.raises(DSQuantError, match="lora_bias"):
        dsquant.export_model(plain, out, adapter=adapter)
    adapted(base, adapter, target_modules=["q_proj"])
    with pytest.raises(DSQuantError, match="of another model"):
        dsquant.export_model(saved("qwen3", tmp_path / "other"), out, adapter=adapter)
    with pytest.raises(DSQuantError, match="holds a model already"):
        dsquant.export_model(plain, plain)
    with file_size_limit(20_000), pytest.raises(DSQuantError, match="cannot write"):
        dsquant.export_model(plain, out)
    assert not list(out.glob("*.safetensors*"))
    (adapter / lora.BASE_FILE).write_text('{"version": 1, "dtype": "bfloat16", "weights": {}}')
    with pytest.raises(DSQuantError, match="cannot hold the int4 weights"):
        dsquant.export_model(plain, out, CT, adapter=adapter, merge=False)
    dsquant.export_model(plain, out, adapter=adapter, merge=False)
    assert_identical(opened(out).state_dict(), decoded_twin(base).state_dict())


@pytest.mark.slow
def test_from_a_run_to_a_folder_that_opens_without_dsquant(ranks, tmp_path, capsys):
    plain, run, out, text = saved("qwen3", tmp_path / "plain"), *map(tmp_path.joinpath, "rot")
    text.write_text(" ".join(f"w{number % 7}" for number in range(400)))
    config = ROOT / "configs/fsdp2_adamw8bit_lora_int4.yaml"
    common = ("--model", plain, "--data", text)
    training = ("--config", config, "--sequence-length", 8, "--steps", 4, "--lr", 0.01)
    assert error_of(ranks, *common, *training, "--output", run) is None
    assert summary(run)["held_out_loss"] < summary(run)["held_out_loss_before"]
    exporting = ("--adapter", run / "adapter", "--to", CT, "--tokens", 32, "--output", out)
    assert cli.main(["export", *map(str, (*common, *exporting))]) == 0
    assert 95 < float(capsys.readouterr().out.split("keeps ")[1].split("%")[0]) < 105
    script = (
        "import sys, transformers; run = transformers.pipeline('text-generation', sys.argv[1]);"
        "run('w1 w2', max_new_tokens=2); assert 'dsquant' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, out], check=True)


def export_on_a_gpu(plain, adapter, out):
    from tests.simulated_gpu.ranks import own_device

    batches = [experts.TOKENS.to(own_device())]
    dsquant.export_model(plain, out, CT, adapter=adapter, format="int8_zp", calibration=batches)


def test_calibrating_on_a_gpu(gpu_ranks, tmp_path):
    plain, adapter = saved("qwen3", tmp_path / "plain"), tmp_path / "adapter"
    model = adapted(dsquant.load_model(plain), adapter, target_modules="all-linear")
    lora.describe_base(adapter, WeightSettings(), torch.bfloat16)
    gpu_ranks(1).run_script(export_on_a_gpu, plain, adapter, tmp_path / "out")
    exported = dsquant.load_model(tmp_path / "out", dtype=torch.float32)
    assert error_in(logits(exported), logits(model.eval())) < 0.1
