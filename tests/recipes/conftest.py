import pytest
import tokenizers
import transformers

from dsquant.recipes.data import python_documentation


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
