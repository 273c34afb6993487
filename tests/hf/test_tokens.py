"""A long document goes through the tokenizer in windows, and gives the tokens of one call."""

import random

import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from dsquant.cli.data import python_documentation
from dsquant.hf import tokens

WINDOW = 1024
PROSE = python_documentation()[0][:12_000]
RUNS = ["a", "ab", " ", "\n", "1", "123 ", "é", "e\u0301", "日本語", "😀", "</s>", " \n", "=", "'s"]
GROUPED_DIGITS = Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)|\s+")
# As in Llama 3, Llama 2, T5 and BERT.
KINDS = {
    "byte-level BPE": (
        models.BPE,
        None,
        pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(GROUPED_DIGITS, "isolated"),
                pre_tokenizers.ByteLevel(use_regex=False),
            ]
        ),
    ),
    "BPE without words": (models.BPE, None, pre_tokenizers.Metaspace(split=False)),
    "unigram": (models.Unigram, normalizers.NFKC(), pre_tokenizers.Metaspace()),
    "word pieces": (models.WordPiece, normalizers.BertNormalizer(), pre_tokenizers.Whitespace()),
}


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    model, normalizer, splitter = KINDS[request.param]
    core = Tokenizer(model())
    core.normalizer, core.pre_tokenizer = normalizer, splitter
    trainer = core.model.get_trainer()
    trainer.vocab_size, trainer.show_progress = 500, False
    trainer.special_tokens = ["[UNK]", "<s>", "</s>"]
    if model is models.Unigram:
        trainer = type(trainer)(
            special_tokens=["[UNK]", "<s>", "</s>"], unk_token="[UNK]", show_progress=False
        )
    core.train_from_iterator([*PROSE.splitlines(), *(run * 40 for run in RUNS * 9)], trainer)
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(tokens, "_WINDOW", WINDOW)
    monkeypatch.setattr(tokens, "_OVERLAP", 256)


def in_one_call_each(tokenizer, documents):
    return [token for text in documents for token in [*tokenizer(text).input_ids, 2]]


@pytest.mark.parametrize("seed", range(4))
def test_the_tokens_are_those_of_one_call(tokenizer, seed):
    draw = random.Random(seed)

    def piece():
        start, length = draw.randrange(len(PROSE)), draw.choice([1, 7, 300, 1500])
        return draw.choice([PROSE[start : start + length], draw.choice(RUNS) * length])

    documents = ["".join(piece() for _ in range(count)) for count in (0, 1, 25, 2, 1, 25)]
    stream = tokens.token_stream(tokenizer, documents)
    assert stream.tolist() == in_one_call_each(tokenizer, documents)


def test_no_call_gets_more_than_a_window(tokenizer, monkeypatch):
    documents = [PROSE, " ".join(PROSE.split()), *PROSE.splitlines()]
    expected, call, sizes = in_one_call_each(tokenizer, documents), type(tokenizer).__call__, []

    def measured(self, text, **options):
        sizes.append(len("".join(text)))
        return call(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", measured)
    assert tokens.token_stream(tokenizer, documents).tolist() == expected
    assert max(sizes) == WINDOW
