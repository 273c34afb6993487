"""What `dsquant plan` reads, chooses and refuses. tests/recipes/test_plan.py checks its figures."""

import argparse
import json
import re
import sys

import huggingface_hub
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from dsquant import cli
from dsquant.cli.arguments import size
from dsquant.cli.plan import setups
from dsquant.hf import shapes
from tests.hf.support import FAMILIES, tiny
from tests.support import ROOT

# Llama 2's, which has 6,738,415,616 parameters.
LLAMA_7B = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 4096}
LLAMA_7B |= {"intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
SMALL = LLAMA_7B | {"num_hidden_layers": 1}


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    """Runs the command on a config, and gives its exit status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(arguments="", config=SMALL):
        (tmp_path / "model.json").write_text(json.dumps(config))
        status = cli.main(f"plan --model model.json --gpu-memory 80GB {arguments}".split())
        printed = capsys.readouterr()
        return status, printed.out if status < 2 else printed.err

    return run


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    (folder / "config.json").write_text(json.dumps(LLAMA_7B))
    return shapes.read(str(folder), 16)


@pytest.fixture
def plan_large(plan, large, monkeypatch):
    monkeypatch.setattr(shapes, "read", lambda *_: large)  # once is enough
    return plan


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shapes_are_those_of_the_real_model(family, tmp_path):
    model = tiny(family)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    found = shapes.read(str(tmp_path), 4)
    assert [weight.shape for weight in found.weights] == [p.shape for p in model.parameters()]
    assert found.adapters
    assert found.is_causal == (family != "t5")


def test_a_hub_name_fetches_the_config_alone(plan, tmp_path, monkeypatch):
    fetched = []
    download = lambda *file: fetched.append(file) or tmp_path / "model.json"  # noqa: E731
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert plan("--model someone/model-1.5")[0] == 0
    assert fetched == [("someone/model-1.5", "config.json")]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("machine", "recommended"),
    [
        ("--gpus 8", "zero2-8bit"),
        ("--gpus 8 --gpu-memory 20GB", "zero3-8bit"),
        ("--gpus 8 --only fsdp2 32BIT", "fsdp2-32bit"),
        ("--gpus 8 --output c.yaml", "fsdp2-8bit"),
        ("--gpus 1", "zero3-4bit"),
        ("--gpu-memory 64GB", "zero3-8bit-bf16master"),
        ("--gpu-memory 24GB --host-memory 128GB", "zero2-8bit-cpu"),
        ("--gpu-memory 24GB --host-memory 48GB --disk 1T", "zero3-8bit-cpu-bf16master"),
        ("--gpu-memory 24GB --host-memory 32GB --disk 1T", "zero3-8bit-nvme"),
        ("--gpu-memory 24GB", "zero2-lora-int8"),  # nothing is assumed of the host
        ("--gpu-memory 24GB --headroom 18GB", "zero2-lora-int4"),
        ("--gpu-memory 2GB --host-memory 48GB --disk 1T", "zero3-8bit-nvme-all"),
        # Under ZeRO-2 the model would train, but `dsquant train` could not load it.
        ("--gpus 8 --host-memory 64GB", "zero3-8bit"),
    ],
)
def test_the_best_that_fits_is_recommended(plan_large, machine, recommended):
    status, printed = plan_large(f"{machine} --json")
    assert (status, json.loads(printed)["recommended"]) == (0, recommended)


def test_the_table_has_every_set_up_and_says_what_is_left_out(plan_large, tmp_path):
    status, printed = plan_large("--gpus 16 --nodes 2 --gpu-memory 9GB --output a/b.json --disk 1G")
    rows = {line.split()[0]: line for line in printed.splitlines() if line}
    assert status == 0
    assert "6,738,415,616 parameters" in printed
    assert "Left out: activations" in printed
    assert {name for name in setups.ALL if "fsdp" not in name} <= rows.keys()
    assert rows["zero2-8bit"].endswith("no: GPU")
    assert rows["zero3-8bit"].endswith("yes")
    assert rows["zero3-8bit-cpu"].endswith("give --host-memory")
    assert rows["zero3-8bit-nvme"].endswith("no: disk")
    assert "Recommended: zero3-8bit " in printed
    assert "--nnodes 2" in rows["Train:"]
    assert json.loads((tmp_path / "a/b.json").read_text())["zero_optimization"]["stage"] == 3


def test_activations_decide_what_fits_and_the_command_keeps_to_them(plan):
    model = transformers.LlamaConfig(num_hidden_layers=4).to_dict()
    job = "--gpu-memory 12GB --only zero2-lora-int4 --sequence-length 2048 --micro-batch-size 4"
    assert plan(job, model)[0] == 0
    assert plan(f"{job} --gpu-memory 6GB", model)[0] == 1
    status, printed = plan(
        f"{job} --gpu-memory 6GB --gradient-checkpointing --output c.json", model
    )
    assert status == 0
    assert printed.rstrip().endswith("--sequence-length 2048 --gradient-checkpointing")
    assert "Left out: the CUDA context" in printed
    assert "exceeds the 2048" in plan(f"{job} --sequence-length 4096", model)[1]
    assert "needs --sequence-length" in plan("--gradient-checkpointing", model)[1]


def test_muon_keeps_one_moment_for_the_hidden_matrices_and_has_no_4_bits(plan):
    found = json.loads(plan("--optimizer Muon --only zero2 --json")[1])
    hidden, others = 4 * 4096**2 + 3 * 4096 * 11008, 2 * 32000 * 4096 + 3 * 4096
    assert found["setups"]["zero2-32bit"]["gpu"]["state"] == 4 * hidden + 8 * others
    assert "needs 8 bits" in found["unavailable"]["zero2-4bit"]


def test_a_node_holds_the_offload_of_its_own_ranks(plan_large):
    def host(nodes):
        printed = plan_large(f"--gpus 8 --nodes {nodes} --only zero3-32bit-cpu --json")[1]
        return json.loads(printed)["setups"]["zero3-32bit-cpu"]["host"]["state"]

    assert (host(1), host(4)) == (8 * 6_738_415_616, 2 * 6_738_415_616)


def test_when_nothing_fits_nothing_is_written(plan_large, tmp_path):
    status, printed = plan_large("--gpu-memory 1GB --output c.json")
    assert status == 1
    assert "Nothing fits" in printed
    assert not (tmp_path / "c.json").exists()


def test_the_manual_shows_what_is_printed(plan_large):
    page = (ROOT / "docs/setup/choosing.md").read_text()
    (arguments,) = re.findall(r"^dsquant plan (.+)", page, re.MULTILINE)
    printed = [line.split() for line in plan_large(arguments)[1].splitlines()]
    (shown,) = re.findall(r"```text\n(Set-up.*?)```", page, re.DOTALL)
    assert [line for line in shown.splitlines() if line.split() not in printed] == ["..."]


def test_lora_is_left_out_only_without_peft(plan, monkeypatch):
    t5 = transformers.T5Config(num_layers=1)
    printed = " ".join(plan("--output c.json", t5.to_dict())[1].split())
    assert "Not planned" not in printed
    assert "script of your own" in printed
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "dsquant[lora]" in plan("--only lora")[1]


@pytest.mark.parametrize(
    ("arguments", "config", "error"),
    [
        ("--model ./nowhere", SMALL, "no file or folder ./nowhere"),
        ("--model .", SMALL, "config.json is missing"),
        ("", {"zero_optimization": {}}, "cannot use model.json"),
        ("", [1], "cannot use model.json"),
        ("", SMALL | {"hidden_size": "wide"}, "hidden_size"),
        ("", SMALL | {"vocab_size": -5}, "negative"),
        ("", SMALL | {"num_key_value_heads": 0}, "does not describe a model"),
        ("", SMALL | {"num_hidden_layers": 10**9}, "more than 100 tensors"),
        ("", SMALL | {"quantization_config": {"quant_method": "gptq"}}, "quantized already"),
        ("--only zreo3", SMALL, "Did you mean 'zero3'"),
        ("--only fsdp2 nvme", SMALL, "no set-up has all of fsdp2, nvme"),
        ("--gpus 3 --nodes 2", SMALL, "3 do not divide among 2"),
        ("--headroom 1T", SMALL, "leaves nothing"),
        ("--output model.json", SMALL, "model.json exists"),
        ("--output c.json --only fsdp2", SMALL, "should end in .yaml"),
        ("--output model.json/c.json", SMALL, "cannot write"),
    ],
)
def test_bad_input_is_named(plan, monkeypatch, arguments, config, error):
    monkeypatch.setattr(shapes, "_MOST_TENSORS", 100)
    status, printed = plan(arguments, config)
    assert status == 2
    assert error in printed


def test_remote_code_is_never_run(plan, tmp_path):
    (tmp_path / "custom.py").write_text("open('ran', 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    assert "needs remote code" in plan("", {"model_type": "custom", "auto_map": classes})[1]
    assert plan("", SMALL | {"auto_map": classes})[0] == 0
    assert not (tmp_path / "ran").exists()


@given(
    st.integers(1, 10**6),
    st.sampled_from(
        [("GB", 10**9), ("g", 10**9), ("GiB", 2**30), ("Mi", 2**20), ("tb", 10**12), ("B", 1)]
    ),
    st.sampled_from(["{}", "{} ", " {}.0"]),
)
def test_sizes_as_people_type_them(number, unit, spelling):
    assert size(spelling.format(number) + unit[0]) == pytest.approx(number * unit[1], rel=1e-15)


@pytest.mark.parametrize("text", ["80", "GB", "-1GB", "1,5TB", "nanGB", "9" * 400 + "G", "8iB"])
def test_a_size_needs_a_number_and_a_unit(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as 80GB"):
        size(text)
