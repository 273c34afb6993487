import shutil
import types

import pytest
import tokenizers
import transformers

from dsquant.cli.data import python_documentation
from tests.hf.support import tiny


@pytest.fixture(scope="session")
def gpu_jobs(gpu_ranks):
    """In place of `ranks`: a command starts its own group on all the GPUs, as under a launcher."""
    return lambda count: types.SimpleNamespace(run=gpu_ranks().run_script)


@pytest.fixture(scope="session")
def short(tmp_path_factory):
    """Arguments for a run of a moment."""
    text = tmp_path_factory.mktemp("data") / "text.txt"
    text.write_text(python_documentation()[0][:3000], encoding="utf-8")
    return "--data", text, "--sequence-length", 8


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A pretrained model's files, with dropout."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        python_documentation(), 300, special_tokens=["<end>"], show_progress=False
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>"
    ).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=64, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory, model_folder):
    """With grouped attention and a tied head, as small pretrained models have."""
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("base"), dirs_exist_ok=True)
    tiny("tied", vocab_size=300, attention_dropout=0.1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def wide_model_folder(tmp_path_factory, model_folder):
    """Its packed MLP is large enough for ZeRO-3 to swap, and its text depends on every weight."""
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("wide"), dirs_exist_ok=True)
    model = tiny("llama", vocab_size=300, intermediate_size=2**14 + 64, eos_token_id=None)
    model.bfloat16().save_pretrained(folder)
    return folder
