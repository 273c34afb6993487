"""The one reader of configs."""

import base64
import json

import pydantic
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dsquant import DSQuantError
from dsquant.config import parse, read_config, refuse_near_miss, without_auto
from dsquant.weights.settings import read_weight_settings

CLEAN = {"zero": {"stage": 3, "size": 500_000_000, "path": "naïve"}, "betas": [0.9, 1e-4]}
WRITTEN = {
    "a.json": """// by hand
        {
          "zero": {"stage": 3, /* was 2 */ "size": 5e8, "path": "naïve",},  # the last is a folder
          "betas": [0.9, 1E-4,],
        }
    """,
    "a.YML": "---\n# by hand\nzero:\n  stage: 3\n  size: 5e8\n  path: naïve\nbetas: [.9, 1e-4,]\n",
}
SAVED_AS = [
    ("utf-8", "", "\n"),
    ("utf-8", "\ufeff", "\r\n"),
    ("utf-16-le", "\ufeff", "\r\n"),
    ("utf-16-be", "\ufeff", "\n"),
    ("utf-16-le", "", "\n"),
    ("utf-32-le", "\ufeff", "\r"),
]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize(("encoding", "mark", "newline"), SAVED_AS)
def test_a_file_reads_alike_however_it_was_saved(read, name, encoding, mark, newline):
    assert read(name, (mark + WRITTEN[name]).replace("\n", newline).encode(encoding)) == CLEAN


def test_a_mapping_a_path_or_base64(read, tmp_path, monkeypatch):
    copy = read_config(CLEAN)
    assert copy == CLEAN
    assert copy["betas"] is not CLEAN["betas"]
    assert read_config(base64.urlsafe_b64encode(WRITTEN["a.json"].encode()).decode()) == CLEAN
    assert read("no-suffix", WRITTEN["a.json"]) == CLEAN
    assert read("no-suffix", WRITTEN["a.YML"], yaml_by_default=True) == CLEAN
    assert read("a.json", WRITTEN["a.json"], yaml_by_default=True) == CLEAN
    monkeypatch.chdir(tmp_path)
    assert read_config("e30=") == {}
    (tmp_path / "e30=").write_text('{"a": 1}')
    assert read_config("e30=") == {"a": 1}
    for absent in ("conf", "absent.json", "x" * 5000, "."):
        with pytest.raises(DSQuantError, match=f"cannot read {absent}"):
            read_config(absent)


def test_yaml_numbers_are_read_as_people_mean_them(read):
    text = "a: [1e-4, 2E3, .5, 010, 08, 1_000, -3]\nb: ['1e-4', 1:30, 2024-01-02]"
    assert repr(read("a.yaml", text)) == repr(
        {"a": [1e-4, 2000.0, 0.5, 10, 8, 1000, -3], "b": ["1e-4", "1:30", "2024-01-02"]}
    )


def test_what_an_alias_repeats_is_a_copy(read):
    config = read("a.yaml", "a: &both {device: cpu}\nb: *both\nc: {<<: *both, pin: true}")
    config["a"]["device"] = "nvme"
    assert (config["b"], config["c"]) == ({"device": "cpu"}, {"device": "cpu", "pin": True})


_TEXT = st.text("abcé '\"#/:,{}[]\\", max_size=8).filter(lambda text: "'''" not in text)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(_TEXT, _VALUES, max_size=3))
def test_what_the_standard_writers_write_comes_back(tmp_path_factory, values):
    for name, dump in (("a.json", json.dumps), ("a.yaml", yaml.safe_dump)):
        path = tmp_path_factory.getbasetemp() / name
        path.write_text(dump(values))
        assert read_config(path) == values


def doubled(line):
    """Under two kilobytes, and 2**60 values with the aliases written out."""
    return "a0: &a0 {b: 1}\n" + "".join(line.format(n + 1, n) + "\n" for n in range(60))


REFUSED = {
    "large.json": ('{"a": 1}' + " " * 2**18, "larger than 256 KiB"),
    "large.yaml": ("a: 1\n" + "#" * 2**18, "larger than 256 KiB"),
    "deep.json": ('{"a":' * 33 + "1" + "}" * 33, "more than 32 deep"),
    "deep.yaml": ("{a: " * 33 + "1" + "}" * 33, "more than 32 deep"),
    "bottomless.json": ("[" * 100_000, "more than 32 deep"),
    "bottomless.yaml": ("- " * 100_000, "more than 32 deep"),
    "circular.yaml": ("a: &a [*a]", "more than 32 deep"),
    "aliases.yaml": (doubled("a{0}: &a{0} [*a{1}, *a{1}]"), "the limit for a config"),
    "merges.yaml": (doubled("a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}"), "the limit for a config"),
    "wide.yaml": (f"a: &a {'x' * 3000}\nb: [{'*a, ' * 100}]", "in full, is larger than 256 KiB"),
    "digits.json": (f"a: {'1' * 100_000}x{',' * 100_000}", "line 1: .* only in strict JSON"),
    "blocks.json": ("{\na: [" + "'''x'''," * 30_000 + "]}", "line 2: .* only in strict JSON"),
    "empty.json": ("// nothing", "should hold keys and values"),
    "empty.yaml": ("", "should hold keys and values"),
    "list.json": ("[{}]", "should hold keys and values"),
    "twice.json": ('{"a": {"b": 1, "b": 2}}', "the key 'b' comes twice"),
    "twice.yaml": ("a:\n  b: 1\n  'b': 2", "line 3.*the key 'b' comes twice"),
    "cut.json": ('{\n"a": {', "line 2: not valid JSON"),
    "joined.json": ('{"a": 1}\n{"a": 2}', "line 2: not valid JSON"),
    "comment.json": ('{"a": 1} /* no end', "never ends"),
    "infinite.json": ('{"a": 1e999}', "not valid JSON"),
    "tab.yaml": ("a: 1\n\tb: 2", "line 2: not valid YAML"),
    "two.yaml": ("a: 1\n---\nb: 2", "single document"),
    "tag.yaml": ("a: !!bool maybe", "not valid YAML"),
    "latin1.json": (b'{\r\n"a": "caf\xe9"}', "line 2: this is not UTF-8"),
    "padded.json": (b'{"a": 1}\0\0', "zero bytes"),
    "halved.json": ('{\n"a": 1}'.encode("utf-16")[:-1], "line 2: this is not UTF-16"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(DSQuantError, match=f"{name}.*{message}"):
        read(name, content)


def test_the_limits_are_reached_and_hold_for_mappings_too(read):
    assert read("a.json", '{"a": 1}'.ljust(2**18)) == {"a": 1}
    deepest = '{"a": ' * 32 + "1" + "}" * 32
    assert read("a.json", deepest) == read("a.yaml", deepest) == json.loads(deepest)
    circular = {}
    circular["a"] = circular
    with pytest.raises(DSQuantError, match="more than 32 deep"):
        read_config(circular)


def test_a_long_line_may_stand_beside_comments(read):
    names = [f'layers.{number} // "# /*,]' for number in range(2000)]
    text = f'// it\'s "long\n{{"names": {json.dumps(names)}, /* b */ "c": [1,], # d\n}}'
    assert read("a.json", text) == {"names": names, "c": [1]}


def test_a_long_value_that_is_almost_a_number_is_text(read):
    """A pattern that backtracks would take minutes."""
    text = "1" * 200_000 + "x"
    assert read("a.yaml", f"a: {text}") == read("a.json", f'{{"a": "{text}"}}') == {"a": text}


def test_auto_is_left_out_at_every_level():
    assert without_auto({"a": "auto", "b": {"c": "auto", "d": 0}}) == {"b": {"d": 0}}


def test_the_weights_settings_may_be_text():
    text = {"group_size": "3.2e1", "symmetric": "false", "group_dim": "0"}
    clean = {"group_size": 32, "symmetric": False, "group_dim": 0}
    assert read_weight_settings(text, "weights").arguments().items() >= clean.items()


class Offload(pydantic.BaseModel, extra="forbid"):
    pin_memory: bool = False


class Zero(pydantic.BaseModel, extra="forbid"):
    stage: int
    offload: Offload | None = None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"STAGE": 1}, "zero: unknown key 'STAGE'. Did you mean 'stage'"),
        ({"stage": 1, "offload": {"pin-memory": 1}}, "zero.offload: .*Did you mean 'pin_memory'"),
        ({"stage": 1, 5: 1}, "unknown key 5. Known: offload, stage"),
    ],
)
def test_a_misspelt_key_gets_the_nearest(values, message):
    with pytest.raises(DSQuantError, match=message):
        parse(Zero, values, "zero")


def test_among_others_keys_only_a_slip_is_refused():
    known = ("lora", "bf16", "fp16", "optimizer")
    for key in (*known, "fp8", "wandb", "optimizer_notes"):
        refuse_near_miss(key, known, "config")
    for slip, meant in {"LoRA": "lora", "loar": "lora", "pf16": "fp16", "bf_16": "bf16"}.items():
        with pytest.raises(DSQuantError, match=f"Did you mean '{meant}'"):
            refuse_near_miss(slip, known, "config")
