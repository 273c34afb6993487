"""Muon in one process: against PyTorch's, which parameter takes which rule, and its state."""

import copy
import gc
import inspect
import pickle

import pytest
import torch
from torch import nn

import dsquant
from dsquant.kernels import newton_schulz
from dsquant.optim.build import registry, replace
from tests.engines.deepspeed_jobs import announcements
from tests.muon import jobs
from tests.support import (
    ROOT,
    TRITON,
    assert_identical,
    backend,
    floats,
    parameters,
    snapshot,
    train,
)

SHAPES = (70, 65), (33, 130), (1, 9)


def relative_error(actual, expected, start):
    return ((actual.float() - expected).norm() / (expected - start).norm()).item()


@pytest.mark.torch_versions
def test_the_arguments_and_defaults_are_pytorchs():
    ours, theirs = (inspect.signature(cls).parameters for cls in (dsquant.Muon, torch.optim.Muon))
    pairs = [(name, each.default) for name, each in theirs.items()]
    assert [(name, each.default) for name, each in ours.items()][: len(pairs)] == pairs


# With PyTorch's own dtype for the products, only the last bits of the momentum can differ.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.005), (torch.float32, 0.03)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "momentum": 0.8, "weight_decay": 0.5},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (2, -1.5, 0.5)},
        {"eps": 100.0, "weight_decay": 0},
    ],
)
def test_at_32_bits_it_steps_as_pytorchs(monkeypatch, dtype, tolerance, settings):
    monkeypatch.setattr(newton_schulz, "product_dtype", lambda _: dtype)
    start, ours, theirs = (parameters(*SHAPES) for _ in range(3))
    optimizer = dsquant.Muon(ours, lr=0.02, bits=32, **settings)
    oracle = torch.optim.Muon(theirs, lr=0.02, **settings)
    for each in (optimizer, oracle):
        train(each, range(1, 4))
    for actual, expected, first in zip(ours, theirs, start, strict=True):
        assert relative_error(actual, expected, first) < tolerance
        momenta = (
            each["momentum_buffer"] for each in (optimizer.state[actual], oracle.state[expected])
        )
        torch.testing.assert_close(*momenta)
        assert torch.equal(actual.grad, expected.grad)


def test_a_whole_model_trains_as_with_pytorchs_muon_and_adamw():
    assert jobs.error(jobs.unsharded(1, 3), jobs.unsharded(1, 3, bits=None)) < 0.03


def test_a_convolution_that_is_given_to_muon_has_a_row_for_each_filter():
    (filters,), (matrix,) = parameters((40, 2, 3, 3)), parameters((40, 18))
    filters.data = filters.data.contiguous(memory_format=torch.channels_last)
    for param in (filters, matrix):
        train(dsquant.Muon([param], use_muon=True), range(2))
    assert torch.equal(filters.flatten(1), matrix)


@pytest.mark.parametrize("device", ["cpu", TRITON], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [(torch.float32, {}), (torch.bfloat16, {"master_bits": 24, "nesterov": False})],
)
def test_the_backends_agree_with_the_reference(device, dtype, settings):
    def trained():
        params = parameters((33, 129), (2, 9, 300), (5, 7), dtype=dtype, device=device)
        train(optimizer := dsquant.Muon(params, lr=0.02, **settings), range(2))
        params[1].grad[0, 3, 5] = torch.inf
        optimizer.step()
        return optimizer, params

    (optimizer, actual), start = trained(), parameters((33, 129), dtype=dtype, device=device)[0]
    with backend("reference"):
        oracle, expected = trained()
    assert relative_error(actual[0], expected[0].float(), start) < 0.05
    if device.type == "cpu":
        assert_identical(snapshot(optimizer), snapshot(oracle))
    # As in PyTorch the fault shows in the whole matrix. The other expert and the state are spared.
    assert actual[1][0].isnan().all()
    assert actual[1][1].isfinite().all()
    assert floats(optimizer.state[actual[1]]["momentum_buffer"]).isfinite().all()


def test_16_bit_weights_keep_steps_that_are_below_their_precision():
    moved = {}
    for dtype, bits in ((torch.float32, 16), (torch.bfloat16, 16), (torch.bfloat16, 32)):
        model = nn.Linear(64, 64, bias=False, dtype=dtype)
        nn.init.ones_(model.weight)
        optimizer = dsquant.Muon(model.parameters(), lr=1e-3, weight_decay=0, master_bits=bits)
        for _ in range(20):
            model.weight.grad = torch.eye(64, dtype=dtype)
            optimizer.step()
        moved[dtype, bits] = 1 - optimizer.fp32_state_dict(model)["weight"].diag().mean().item()
    exact, stochastic, corrected = moved.values()
    assert corrected == pytest.approx(exact, rel=1e-4)
    assert stochastic == pytest.approx(exact, rel=0.15)


def test_the_momentum_takes_about_a_byte_a_parameter():
    params = parameters((96, 576), (2, 8, 1536))
    train(optimizer := dsquant.Muon(params, ns_steps=0), range(1))
    report = dsquant.memory_report(optimizer)
    assert report.parameters == sum(param.numel() for param in params)
    assert report.bytes_per_parameter <= 1.03


def muon_names(model, optimizer):
    chosen = {p for group in optimizer.param_groups if group["use_muon"] for p in group["params"]}
    return {name for name, param in model.named_parameters() if param in chosen}


@pytest.mark.parametrize(
    "given",
    [
        lambda model: model,
        nn.Module.parameters,
        nn.Module.named_parameters,
        dsquant.parameter_groups,
    ],
)
def test_only_hidden_matrices_go_to_muon_and_the_log_says_so(given):
    model = jobs.Model()
    with announcements() as lines:
        optimizer = dsquant.Muon(given(model), lr=0.02, adamw_lr=0.003, adamw_eps=1e-9)
    assert muon_names(model, optimizer) == set(jobs.HIDDEN)
    for group in optimizer.param_groups:
        assert (group["lr"], group["eps"]) == ((0.02, 1e-7) if group["use_muon"] else (0.003, 1e-9))
    assert lines == [
        "dsquant: Muon takes the hidden matrices (4 of 15,767 elements), and AdamW embeddings "
        "(1 of 4,171 elements), heads (1 of 5,723 elements), vectors (4 of 278 elements)"
    ]


def test_task_heads_and_tables_of_adapters_take_adamws_step():
    model = nn.ModuleDict(
        {name: nn.Linear(8, 4) for name in ("multi_head", "qa_outputs", "v_head")}
    )
    model["lora_embedding_A"] = nn.ParameterDict({"default": torch.ones(4, 8)})
    assert muon_names(model, dsquant.Muon(model)) == {"multi_head.weight"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "hidden"),
    [
        ("gpt2", {"c_attn.weight", "c_proj.weight", "c_fc.weight"}),
        ("bert", {"query.weight", "key.weight", "value.weight", "dense.weight"}),
        (
            "gpt_oss",
            {f"{name}_proj.weight" for name in "qkvo"}
            | {"router.weight", "experts.gate_up_proj", "experts.down_proj"},
        ),
    ],
)
def test_the_hidden_matrices_of_transformers_models(family, hidden):
    import transformers

    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, is_decoder=True)
    config.tie_word_embeddings = False
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    names = muon_names(model, dsquant.Muon(model.parameters()))
    assert {".".join(name.split(".")[-2:]) for name in names} == hidden


def test_a_model_that_the_search_cannot_see_gets_a_warning_and_a_way_out():
    model = jobs.Model()
    gc.freeze()
    try:
        with pytest.warns(UserWarning, match="Pass the model itself"):
            dsquant.Muon(model.parameters())
        assert muon_names(model, dsquant.Muon(model)) == set(jobs.HIDDEN)
    finally:
        gc.unfreeze()


def test_groups_say_otherwise_and_keep_their_own_settings():
    model = jobs.Model()
    groups = [
        {"params": model.tokens.parameters(), "use_muon": True},
        {"params": [model.experts], "use_muon": False, "betas": (0.8, 0.9), "lr": 0.5, "bits": 4},
        {"params": model.up.parameters(), "lr": 0.25, "adamw_lr": 0.125},
    ]
    optimizer = dsquant.Muon(groups, adamw_lr=0.003)
    optimizer.add_param_group({"params": [*model.down.parameters(), model.output.weight]})
    assert muon_names(model, optimizer) == {"tokens.weight", "up.weight", "down.weight"}
    assert [g["lr"] for g in optimizer.param_groups] == [1e-3, 0.5, 0.25, 0.125, 1e-3, 0.003]
    assert optimizer.param_groups[1]["betas"] == (0.8, 0.9)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_muon": True}, "needs matrices, and parameter 1 of group 0 has shape \\(8,\\)"),
        ({"bits": 4}, "momentum cannot have bits=4"),
        ({"gradient_release": True}, "gradient_release is not supported"),
        ({"paged": True, "master_bits": 24}, "cannot page the corrections"),
        ({"adjust_lr_fn": "rms"}, "adjust_lr_fn"),
        ({"betas": (0.9, 0.99)}, "adamw_betas"),
        ({"process_group": "world"}, "should be a ProcessGroup"),
    ],
)
def test_refusals(settings, words):
    with pytest.raises(dsquant.DSQuantError, match=words):
        dsquant.Muon(parameters((8, 8), (8,)), **settings)


def test_a_group_that_is_refused_adds_neither_of_its_halves():
    optimizer = dsquant.Muon(parameters((8, 8)))
    with pytest.raises(dsquant.DSQuantError, match="float64"):
        optimizer.add_param_group(
            {"params": parameters((4, 4)) + parameters(4, dtype=torch.double)}
        )
    assert len(optimizer.param_groups) == 1


def test_a_parameter_without_a_gradient_is_left_alone():
    first, second = parameters((64, 64), (64, 64))
    optimizer, before = dsquant.Muon([first, second]), second.clone()
    first.grad = torch.ones(64, 64)
    optimizer.step()
    assert torch.equal(second, before)
    train(optimizer, range(1))
    assert [optimizer.state[param]["step"] for param in (first, second)] == [2, 1]


def test_state_dicts_copies_and_pickles_continue_bit_for_bit(tmp_path):
    model = jobs.Model()
    train(optimizer := dsquant.Muon(model.parameters()), range(2))
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    loaded = dsquant.Muon(copy.deepcopy(model))
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    others = loaded, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
    for each in (optimizer, *others):
        train(each, range(2, 4))
    assert_identical(list(map(snapshot, others)), [snapshot(optimizer)] * 3)


def test_it_loads_pytorchs_state_and_refuses_sgds():
    theirs = torch.optim.Muon(parameters(*SHAPES))
    train(theirs, range(1))
    ours = dsquant.Muon(parameters(*SHAPES), bits=32)
    ours.load_state_dict(theirs.state_dict())
    momenta = ([state["momentum_buffer"] for state in o.state.values()] for o in (ours, theirs))
    assert_identical(*momenta)
    train(sgd := dsquant.SGD(parameters(*SHAPES)), range(1))
    with pytest.raises(dsquant.DSQuantError, match="saved by another rule"):
        ours.load_state_dict(sgd.state_dict())


def test_pytorchs_muon_is_replaced_with_all_of_its_parameters():
    embedding = nn.Embedding(64, 64)
    optimizer = torch.optim.Muon(embedding.parameters(), lr=0.02, momentum=0.8)
    replace.quantize(optimizer, replace.read_block({"bits": 8}, "the block"))
    train(optimizer, range(1))
    assert type(optimizer) is dsquant.Muon
    assert optimizer.param_groups[0]["momentum"] == 0.8
    assert optimizer.state[embedding.weight]["momentum_buffer"].bits == 8


def test_a_config_names_it_and_may_keep_vectors_from_decay():
    model, block = jobs.Model(), {"type": "DSQuantMuon", "params": {"groups": True}}
    optimizer = registry.build(block, model.parameters(), model)
    found = [(g["use_muon"], g["weight_decay"], g["bits"]) for g in optimizer.param_groups]
    assert found == [(True, 0.1, 8), (False, 0.1, 8), (False, 0.0, 32)]


def test_the_first_releases_state_still_loads():
    """The fixture was written once. It is never regenerated."""
    fixture = torch.load(ROOT / "tests/fixtures/muon_v1.pt", weights_only=True)
    params = [nn.Parameter(weight.clone()) for weight in fixture["weights"]]
    optimizer = dsquant.Muon(params)
    optimizer.load_state_dict(fixture["optimizer"])
    for param in params:
        param.grad = param.detach().flip(0)
    optimizer.step()
    for triple in zip(params, fixture["weights_a_step_later"], fixture["weights"], strict=True):
        assert relative_error(*triple) < 0.05  # the products' dtype depends on the CPU
