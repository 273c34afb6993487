"""Each kind of file that dsquant loads, made to create a marker if any code in it were run."""

import io
import json
import os
import pickle
import shutil
import socket
import sys

import pytest
import safetensors.torch
import torch
import transformers

import dsquant
from dsquant import DSQuantError, cli
from dsquant.checkpoint import manifest
from dsquant.config import read_config
from dsquant.hf import empty_model, lora, models
from tests.recipes.commands import error_of
from tests.support import ROOT


@pytest.fixture
def marker(tmp_path, monkeypatch):
    def offline(*address):
        pytest.fail(f"a load reached for the network: {address}")

    monkeypatch.setattr(socket, "getaddrinfo", offline)
    yield tmp_path / "marker"
    assert not (tmp_path / "marker").exists()


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return io.FileIO, (str(self.marker), "w")


def saved(value, **options):
    torch.save(value, content := io.BytesIO(), **options)
    return content.getvalue()


def test_the_payload_works_on_a_reader_that_trusts_it(tmp_path):
    torch.load(io.BytesIO(saved(Payload(tmp_path / "marker"))), weights_only=False).close()
    assert (tmp_path / "marker").exists()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def resume_error(ranks, arguments, folder, files):
    """From a checkpoint with `files` in it, whose list of files vouches for them."""
    shutil.copytree(folder, intact := folder.with_name("intact"))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    sizes = manifest.sizes(folder)
    del sizes[manifest.NAME]
    crc32 = manifest.checksums(folder, sizes)
    edit_json(folder / manifest.NAME, files=sizes, crc32=crc32)
    error = error_of(ranks, *arguments, "--resume")
    shutil.rmtree(folder)
    intact.rename(folder)
    return error


@pytest.mark.slow
def test_a_deepspeed_checkpoint(ranks, tmp_path, short, model_folder, marker):
    arguments = ("--model", model_folder, *short, "--steps", 1, "--output", tmp_path / "run")
    assert error_of(ranks, *arguments) is None
    folder = tmp_path / "run/checkpoints/step-1"
    for name, zipped in [
        ("mp_rank_00_model_states.pt", True),
        ("zero_pp_rank_1_mp_rank_00_optim_states.pt", False),
    ]:
        content = torch.load(folder / name, weights_only=False) | {"note": Payload(marker)}
        files = {name: saved(content, _use_new_zipfile_serialization=zipped)}
        assert f"{folder / name} holds a _io.FileIO" in resume_error(
            ranks, arguments, folder, files
        )


def load_in_spite_of_the_check(folder):
    from dsquant.deepspeed.checkpoints import pickles

    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # as old scripts ask of their users
    with pytest.raises(pickle.UnpicklingError), pickles.restricted(folder):
        torch.load(folder / "unchecked", weights_only=False)
    return {key: os.environ.pop(key) for key in list(os.environ) if key.startswith("TORCH_FORCE")}


@pytest.mark.slow
def test_a_file_that_deepspeed_opens_by_another_name(ranks, tmp_path, marker):
    (tmp_path / "unchecked").write_bytes(saved(Payload(marker)))
    left, _ = ranks(2).run(load_in_spite_of_the_check, tmp_path)
    assert left == {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}


@pytest.mark.slow
def test_a_distributed_checkpoint(ranks, tmp_path, short, model_folder, marker):
    arguments = ("--config", ROOT / "configs/fsdp2_adamw8bit.yaml", "--model", model_folder, *short)
    arguments += ("--steps", 1, "--output", tmp_path / "run")
    assert error_of(ranks, *arguments) is None
    folder, payload = tmp_path / "run/checkpoints/step-1", saved(Payload(marker))

    def with_payload_as(key):
        metadata = pickle.loads((folder / ".metadata").read_bytes())
        for index, place in metadata.storage_data.items():
            if index.fqn == key:
                place.relative_path, place.offset, place.length = "more.distcp", 0, len(payload)
        return {".metadata": pickle.dumps(metadata), "more.distcp": payload}

    for files, message in [
        ({".metadata": pickle.dumps(Payload(marker))}, ".metadata: it holds a _io.FileIO"),
        (with_payload_as("counters.updates"), "counters.updates holds a _io.FileIO"),
        (with_payload_as("model.transformer.wpe.weight"), "_io.FileIO"),
    ]:
        assert message in resume_error(ranks, arguments, folder, files)


def test_a_yaml_config(tmp_path, marker):
    (tmp_path / "a.yaml").write_text(f"a: !!python/object/apply:io.FileIO [{marker}, w]")
    with pytest.raises(DSQuantError, match="a.yaml, line 1.*constructor"):
        read_config(tmp_path / "a.yaml")


@pytest.fixture
def folder(tmp_path, base_folder, marker, monkeypatch):
    """A model, beside a module that leaves the marker when imported."""
    folder = shutil.copytree(base_folder, tmp_path / "model")
    (folder / "custom_generate").mkdir()
    for name in ("custom.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    monkeypatch.setattr("builtins.input", lambda _: "y")  # which transformers would ask
    return folder


LOADERS = {
    "load_model": dsquant.load_model,
    "train": lambda path: models.pretrained(path, 8).module,
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_a_model_that_names_code(folder, load):
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(folder / "config.json", auto_map=classes, architectures=["Model"])
    assert type(load(str(folder))) is transformers.LlamaForCausalLM
    for changes in ({"attn_implementation": "nobody/nothing"}, {"model_type": "custom"}):
        edit_json(folder / "config.json", **changes)
        with pytest.raises(DSQuantError, match="remote code|custom code"):
            load(str(folder))


def test_a_part_of_a_model_that_names_code(tmp_path, marker):
    transformers.LlavaConfig().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", attn_implementation={"text_config": "nobody/nothing"})
    with pytest.raises(DSQuantError, match="remote code"):
        empty_model.read_config(tmp_path)


def test_pickled_weights(folder, marker):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    assert torch.equal(
        LOADERS["train"](str(folder)).model.norm.weight, weights["model.norm.weight"]
    )
    torch.save(weights | {"note": Payload(marker)}, folder / "pytorch_model.bin")
    for load in LOADERS.values():
        with pytest.raises(DSQuantError, match="run code"):
            load(str(folder))


def test_a_tokenizer_and_its_chat_template(folder, marker, capsys):
    expected = models.load_tokenizer(str(folder))("The class").input_ids
    classes = {"AutoTokenizer": ["custom.Tokenizer", "custom.Tokenizer"]}
    edit_json(folder / "tokenizer_config.json", auto_map=classes)
    assert models.load_tokenizer(str(folder))("The class").input_ids == expected
    template = f"{{{{ lipsum.__globals__.__builtins__.open({str(marker)!r}, 'w') }}}}"
    (folder / "chat_template.jinja").write_text(template)
    assert cli.main(["generate", "--model", str(folder), "--prompt", "a", "--chat"]) == 2
    assert "the chat template of" in capsys.readouterr().err


def test_adapters(folder, marker):
    model = dsquant.load_model(folder)
    lora.add_adapters(dsquant.load_model(folder), lora.LoraSettings()).save_pretrained(folder)
    edit_json(folder / "adapter_config.json", megatron_config={"a": 1}, megatron_core="custom")
    with pytest.raises(DSQuantError, match="not plain LoRA"):
        lora.load_adapters(model, folder)
    with pytest.raises(DSQuantError, match="it holds adapters"):
        LOADERS["train"](str(folder))
    (folder / "adapter_model.safetensors").unlink()
    torch.save(Payload(marker), folder / "adapter_model.bin")
    with pytest.raises(DSQuantError, match="adapter_model.safetensors is missing"):
        lora.load_adapters(model, folder)


def test_the_recipes_model_takes_no_kernels_from_the_hub(model_folder):
    """On a GPU, transformers would fetch and run them at the first `train()`."""
    pytest.importorskip("kernels")
    assert not models.pretrained(str(model_folder), 8).module.use_kernels
