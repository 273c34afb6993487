"""`dsquant quantize` and `dsquant generate`, and the settings that they and LoRA refuse."""

import re
import shutil
import sys

import peft
import pytest
import torch

import dsquant
from dsquant import cli
from dsquant.hf import models
from dsquant.hf.models import spread
from tests.hf.support import logits
from tests.recipes.commands import edited, generation_configs, printed_in_rank
from tests.simulated_gpu.ranks import own_device
from tests.support import ROOT, assert_identical

PROMPT = "The class"


@pytest.fixture
def command(capsys):
    """Gives what a command printed, or its one line of error."""

    def run(*arguments):
        capsys.readouterr()
        status, (output, errors) = cli.main(list(map(str, arguments))), capsys.readouterr()
        return errors.splitlines()[-1] if status else output

    return run


def expected_text(folder, prompt, count, adapter=None, **settings):
    """Greedy decoding by hand."""
    model = dsquant.load_model(folder, **settings)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    tokenizer = models.load_tokenizer(folder)
    tokens = tokenizer(prompt).input_ids
    for _ in range(count):
        tokens.append(
            model(torch.tensor([tokens], device=model.device)).logits[0, -1].argmax().item()
        )
    return tokenizer.decode(tokens, skip_special_tokens=True) + "\n"


def expected_on_a_gpu(*arguments):
    """Inside a rank. A card rounds otherwise than the CPU, which can change the likeliest token."""
    return expected_text(*arguments, device=own_device())


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, wide_model_folder):
    torch.manual_seed(0)
    settings = peft.LoraConfig(init_lora_weights=False, lora_alpha=800, target_modules="all-linear")
    folder = tmp_path_factory.mktemp("adapter")
    peft.get_peft_model(dsquant.load_model(wide_model_folder), settings).save_pretrained(folder)
    return folder


def test_quantize_saves_what_load_model_makes(command, tmp_path, model_folder, short):
    tokens = models.token_stream(models.load_tokenizer(model_folder), [short[1].read_text()])
    searched = {"observer": dsquant.observers.MSEObserver}
    cases = {
        (): {},
        ("--config", ROOT / "configs/quantize/int4.yaml"): searched,
        ("--config", ROOT / "configs/quantize/int8_all_layers.yaml", "--group-size", 32): {
            "format": "int8",
            "include": "*",
            "group_size": 32,
        },
        ("--format", "nvfp4", "--exclude", "mlp"): {"format": "nvfp4", "exclude": "mlp"},
        ("--data", short[1], "--tokens", 64, "--dtype", "bfloat16"): {
            "calibration": spread(tokens, 64, 16),
            "dtype": torch.bfloat16,
        },
    }
    assert set((ROOT / "configs/quantize").iterdir()) <= {item for case in cases for item in case}
    for number, (arguments, settings) in enumerate(cases.items()):
        output = tmp_path / str(number)
        printed = command("quantize", "--model", model_folder, "--output", output, *arguments)
        assert re.search(rf"Quantized \d weights to .*\nWrote .* to {output}\n", printed)
        expected = dsquant.load_model(model_folder, **settings)
        assert_identical(logits(dsquant.load_model(output)), logits(expected))
    assert "Calibrating on 64 tokens" in printed
    arguments = ("--model", output, "--prompt", PROMPT, "--max-new-tokens", 2)
    assert command("generate", *arguments) == expected_text(output, PROMPT, 2)


def test_quantize_and_generate_use_the_gpu(gpu_ranks, tmp_path, model_folder, short):
    def printed(*arguments):
        return gpu_ranks(1).run_script(printed_and_peak, *arguments)[0]

    for config in sorted((ROOT / "configs/quantize").iterdir()):
        output = tmp_path / config.stem
        arguments = ("--model", model_folder, "--output", output, "--config", config)
        text, peak = printed("quantize", *arguments, "--data", short[1], "--tokens", 64)
        assert "Wrote" in text
        assert peak > 0
        arguments = ("--model", output, "--prompt", PROMPT, "--max-new-tokens", 2)
        text, peak = printed("generate", *arguments)
        assert [text] == gpu_ranks(1).run(expected_on_a_gpu, output, PROMPT, 2)
        assert peak > 0


def printed_and_peak(*arguments):
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    return printed_in_rank(*arguments), torch.accelerator.max_memory_allocated() - before


def test_calibration_takes_from_all_over_the_text():
    assert [batch[0, 0] for batch in spread(torch.arange(1000), 40, 10)] == [0, 250, 500, 750]
    assert [batch.shape for batch in spread(torch.arange(15), 400, 10)] == [(1, 10), (1, 5)]
    assert [batch.shape for batch in spread(torch.arange(1000), 4, 10)] == [(1, 4)]


def test_generate_in_memory(command, tmp_path, wide_model_folder, adapter):
    folder = wide_model_folder

    def generate(*more, model=folder, prompt=PROMPT):
        return command(
            "generate", "--model", model, "--prompt", prompt, "--max-new-tokens", 4, *more
        )

    texts = [generate(), generate("--format", "none"), generate("--adapter", adapter)]
    settings = [{}, {"format": None}, {"adapter": adapter}]
    assert texts == [expected_text(folder, PROMPT, 4, **each) for each in settings]
    assert len(set(texts)) == 3
    sampled = [generate("--temperature", 50, "--seed", seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]

    assert "needs a chat template" in generate("--chat")
    chat = shutil.copytree(folder, tmp_path / "chat")
    (chat / "chat_template.jinja").write_text("The {{ messages[0].content }}")
    assert generate("--chat", model=chat, prompt="class") == texts[0].removeprefix(PROMPT)


@pytest.mark.parametrize("config", generation_configs(), ids=lambda p: p.stem)
def test_generate_under_zero_3(gpu_jobs, wide_model_folder, adapter, config):
    adapter = None if "cpu" in config.name else adapter
    arguments = ("--deepspeed_config", config, "--prompt", PROMPT)
    arguments += ("--model", wide_model_folder, "--max-new-tokens", 3)
    arguments += ("--adapter", adapter) if adapter else ()
    first, *others = gpu_jobs(2).run(printed_in_rank, "generate", *arguments)
    text, *_ = gpu_jobs(2).run(expected_on_a_gpu, wide_model_folder, PROMPT, 3, adapter)
    assert text in first
    assert not any(text in printed for printed in others)


def test_wrong_input_ends_a_command_with_one_line(command, tmp_path, model_folder, adapter):
    (tmp_path / "file").write_text("group_sise: 32")
    quantize = ("quantize", "--model", model_folder, "--output")
    generate = ("generate", "--model", model_folder, "--max-new-tokens", 2, "--prompt")
    zero3 = ROOT / "configs/generate/zero3_int4.json"
    new, foreign = tmp_path / "new", shutil.copytree(adapter, tmp_path / "foreign")
    (foreign / "adapter_config.json").write_text(
        '{"peft_type": "LORA", "megatron_config": {"a": 1}}'
    )
    for arguments, message in {
        (*quantize, model_folder): "holds a model already",
        (*quantize, tmp_path / "file/new"): "cannot write",
        (*quantize, new, "--config", tmp_path / "file"): "Did you mean 'group_size'",
        (*quantize, new, "--format", "int5"): "unknown format",
        (*quantize, new, "--group-size", 48): "c_attn: group_size=48",
        (*quantize, new, "--data", tmp_path / "absent"): "cannot read",
        (*quantize, new, "--data", tmp_path / "file", "--observer", "minmax"): "would ignore",
        ("quantize", "--model", tmp_path, "--output", new): "config.json is missing",
        (*generate, ""): "--prompt is empty",
        (*generate, "a \udcff"): "not UTF-8",
        (*generate, "word " * 20): "exceed the 16",
        (*generate, "a", "--adapter", tmp_path): "adapter_config.json is missing",
        (*generate, "a", "--adapter", adapter): "cannot load the adapters",
        (*generate, "a", "--adapter", foreign): "not plain LoRA",
        (*generate, "a", "--deepspeed_config", zero3, "--format", "int8"): "gives the format",
    }.items():
        assert re.match(f"dsquant: error: .*{message}", command(*arguments)), arguments
    assert not new.exists()


@pytest.mark.parametrize(
    ("config", "old", "new", "message"),
    [
        ("fsdp2", "lora: {rank: 16, alpha: 32}", "", 'Add a "lora" block'),
        ("fsdp2", "{rank: 16, alpha: 32}", "", "lora is empty"),
        ("fsdp2", "rank:", "r:", "unknown key 'r'"),
        ("fsdp2", "fsdp2", "fsdp1", "lora is for strategy fsdp2"),
        ("fsdp2", "int4", "int3", "weights: .*unknown format"),
        ("zero3", '"lora"', '"LoRA"', "Did you mean 'lora'"),
        ("zero3", '"rank": 16', '"rank": 0', "rank=0"),
        ("zero3", '"rank": 16', '"rank": 8', r"pip install 'dsquant\[lora\]'"),
    ],
)
def test_wrong_lora_settings_are_named(command, tmp_path, monkeypatch, config, old, new, message):
    (path,) = ROOT.glob(f"configs/{config}_adamw8bit_lora_int4.*")
    engine = ("--config" if config == "fsdp2" else "--deepspeed_config", path)
    if "pip" in message:
        monkeypatch.setitem(sys.modules, "peft", None)
    error = command("train", *edited(engine, tmp_path, old, new), "--output", tmp_path / "run")
    assert re.search(message, error)
    assert not (tmp_path / "run").exists()
