"""Chat files to rows and labels. The oracle is transformers' mask for `{% generation %}`."""

import datetime
import json
import random

import pytest
import tokenizers
import torch
import transformers

from dsquant.cli.data import read_examples
from dsquant.cli.train.corpus import Chats
from dsquant.errors import ConfigError
from dsquant.hf import chat, models
from tests.hf.support import tiny

MARKED = (
    "{% for m in messages %}<start>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<stop>\n{% endgeneration %}"
    "{% else %}{{ m.content }}<stop>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
TEMPLATE = MARKED.replace("{% generation %}", "{{ '' }}").replace("{% endgeneration %}", "{{ '' }}")
HELLO = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]


def byte_tokenizer(template=TEMPLATE):
    bytes_only = tokenizers.ByteLevelBPETokenizer()
    bytes_only.train_from_iterator([], 256, special_tokens=["<end>", "<start>", "<stop>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytes_only, eos_token="<end>", chat_template=template
    )


def template(text=TEMPLATE):
    return chat.Template(byte_tokenizer(text), datetime.date(2001, 2, 3))


def read(folder, records, field="text"):
    (path := folder / "chats.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return read_examples(path, field)


def answers(text, conversation):
    found = template(text).examples(conversation)
    return [byte_tokenizer().decode(tokens[is_answer]) for tokens, is_answer in found]


def random_chats(count):
    draw = random.Random(0)
    for _ in range(count):
        roles = ["system"] * draw.randrange(2) + ["user", "assistant"] * draw.randint(1, 3)
        texts = ("".join(draw.choices("ab é\n", k=draw.randrange(9))) for _ in roles)
        yield {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}


def test_the_labels_are_the_answers_that_transformers_marks(tmp_path):
    tokenizer = byte_tokenizer()
    for conversation in read(tmp_path, random_chats(40)):
        expected = tokenizer.apply_chat_template(
            conversation.messages, chat_template=MARKED, return_assistant_tokens_mask=True
        )
        ((tokens, is_answer),) = template().examples(conversation)
        assert tokens.tolist() == expected["input_ids"]
        assert is_answer.int().tolist() == expected["assistant_masks"]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"messages": HELLO}, "text"),
        ({"prompt": "hi", "completion": "hello", "messages": None}, "text"),
        ({"prompt": HELLO[:1], "completion": HELLO[1:]}, "text"),
        ({"turns": [each | {"tool_calls": None} for each in HELLO], "text": "other"}, "turns"),
    ],
)
def test_every_form_of_a_chat_reads_alike(tmp_path, record, field):
    assert read(tmp_path, [record], field)[0].messages == HELLO


def test_a_record_with_text_is_a_document_as_before(tmp_path):
    assert read(tmp_path, [{"text": "plain", "messages": HELLO}]) == ["plain"]


def test_the_answers_within_a_prompt_are_not_learned(tmp_path):
    (conversation,) = read(tmp_path, [{"prompt": HELLO + HELLO[:1], "completion": "bye"}])
    assert answers(TEMPLATE, conversation) == ["bye<stop>\n"]


def test_a_template_that_rewrites_earlier_answers_gives_each_its_own_row(tmp_path):
    shortened = "{{ m.content if loop.last else m.content.split('|')[-1] }}"
    text = TEMPLATE.replace("{{ m.content }}", shortened)
    thinking = [HELLO[0], {"role": "assistant", "content": "hm|yes"}]
    (conversation,) = read(tmp_path, [{"messages": thinking + HELLO + HELLO}])
    assert answers(text, conversation) == ["hello<stop>\n" * 2, "hm|yes<stop>\n"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"text": "plain"}, "should be a chat"),
        ({"messages": "hi"}, "list of messages"),
        ({"messages": []}, "list of messages"),
        ({"messages": HELLO[1]}, "list of messages"),
        ({"messages": [{"from": "human", "value": "hi"}]}, '"role"'),
        ({"messages": [HELLO[0], {"role": "assistant", "content": None}]}, "a text as its"),
        ({"messages": HELLO[:1]}, "no answer to learn"),
        ({"prompt": None, "completion": "a"}, "list of messages"),
        ({"prompt": "\ud83d", "completion": "a"}, "half of a surrogate"),
        ({"messages": HELLO[1:]}, "no answer to a prompt"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, second, message):
    with pytest.raises(ConfigError, match=f"line 2.*{message}"):
        Chats(template(), read(tmp_path, [{"messages": HELLO}, second]), 99, 0)


def test_long_chats_are_cut_and_counted(tmp_path):
    records = [{"prompt": "a" * size, "completion": "b" * 9} for size in (1, 1, 15, 40)]
    conversations = read(tmp_path, records)
    chats = Chats(template(), conversations, 40, 0)
    assert (chats.too_long, chats.left_out, chats.tokens_before(5)) == (2, 1, 5 * 31)
    with pytest.raises(ConfigError, match="0 of the 4 .* --sequence-length 8"):
        Chats(template(), conversations, 8, 0)


@torch.no_grad()
def test_a_batch_has_the_loss_of_its_conversations_alone(tmp_path):
    chats = Chats(template(), read(tmp_path, random_chats(20)), 200, 0)
    assert chats.predictions(15, 9) == chats.batch(15, 9).predictions
    model, batch = tiny("llama", vocab_size=259), chats.batch(0, 6)
    alone = [chats.batch(row, 1) for row in range(6)]
    assert len({each.tokens.numel() for each in alone}) > 1
    summed = sum(models.next_token_loss(model, *each) * each.predictions for each in alone)
    torch.testing.assert_close(models.next_token_loss(model, *batch), summed / batch.predictions)


@pytest.mark.parametrize(
    ("turn", "learned"),
    [
        ("<start>{{ m.role }} {{ m.content }} ", ["hello <start>" * 2]),  # as GLM's
        ("{{ m.role }} {{ m.content }} ", ["hello <end>"] * 2),
    ],
)
def test_an_answer_that_no_token_ends_gets_one(turn, learned):
    opening = turn.partition("{{ m.content")[0].replace("{{ m.role }}", "assistant")
    text = "{% for m in messages %}" + turn + "{% endfor %}"
    text += "{% if add_generation_prompt %}" + opening + "{% endif %}"
    assert answers(text, chat.Conversation(HELLO * 2)) == learned
    template(text).stop_at_end_of_answer(config := transformers.GenerationConfig(eos_token_id=9))
    assert config.eos_token_id == [9, 1 if "<start>" in turn else 0]


def test_a_template_that_moves_the_system_prompt_is_refused():
    moved = "{{ 'be brief ' if loop.last and m.role == 'user' }}{{ m.content }}"  # as Mistral's
    with pytest.raises(ConfigError, match="writes the prompt differently once an answer follows"):
        answers(TEMPLATE.replace("{{ m.content }}", moved), chat.Conversation(HELLO))


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "<think>hm</think>yes"},
        {"content": "yes", "reasoning_content": "hm"},
        {"content": "", "tool_calls": [{"function": {"name": "search"}}]},
    ],
)
def test_a_template_that_drops_a_part_of_the_answer_is_warned_of(answer):
    text = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    with pytest.warns(UserWarning, match="leaves out a part"):
        answers(text, chat.Conversation([HELLO[0], {"role": "assistant", **answer}]))
