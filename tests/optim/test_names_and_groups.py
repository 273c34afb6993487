import pytest
import torch
import transformers

import dsquant
from dsquant import DSQuantError, optim
from dsquant.optim.build import registry
from tests.support import floats, parameters, train


def test_the_peers_keywords_are_honoured():
    params = parameters((99,), (100,))
    optimizer = optim.PagedAdEMAMix(params, optim_bits=8, min_8bit_size=100, is_paged=True)
    train(optimizer, range(1))
    assert [getattr(optimizer.state[p]["exp_avg"], "bits", 32) for p in params] == [32, 8]


@pytest.mark.parametrize(
    ("cls", "arguments", "message"),
    [
        (optim.AdamW8bit, {"optim_bits": 32}, "AdamW8bit has bits=8, not 32"),
        (optim.AdamW4bit, {"bits": 8}, "AdamW4bit has bits=4, not 8"),
        (optim.PagedAdamW8bit, {"is_paged": False}, "has paged=True"),
        (optim.AdamW, {"bits": 8, "optim_bits": 32}, "bits and optim_bits disagree"),
        (optim.AdEMAMix, {"amsgrad": True}, "unknown argument 'amsgrad'"),
        (optim.AdamW8bit, {"differentiable": True}, "differentiable=True is not supported"),
        (optim.AdamW8bit, {"fused": "yes"}, "fused='yes' should be True, False or None"),
        (optim.AdamW8bit, {"block_size": 64}, "block_size=64 is not supported, only 256"),
        (optim.AdamW8bit, {"percentile_clipping": 5}, "percentile_clipping=5"),
        (optim.AdamW8bit, {"bf16_stochastic_round": False}, "bf16_stochastic_round=False"),
        (optim.Lion8bit, {"args": {}}, "args={}"),
        (optim.Lion8bit, {"eps": 1e-8}, "unknown argument 'eps'"),
        (optim.Lion, {"min_8bit_size": -1}, "min_8bit_size=-1"),
        (optim.Lion, {"master_bits": 20}, "master_bits=20: should be 16, 24 or 32"),
        (optim.SGD, {"nesterov": True, "dampening": 0.1}, "nesterov needs"),
        (optim.SGD, {"paged": 3}, "paged=3"),
    ],
)
def test_an_argument_that_is_not_honoured_is_an_error(cls, arguments, message):
    with pytest.raises(DSQuantError, match=message):
        cls(parameters((5,)), **arguments)


@pytest.mark.parametrize("key", ["paged", "optim_bits", "gradient_release", "min_8bit_size"])
def test_a_group_cannot_hold_what_is_the_whole_optimizers(key):
    with pytest.raises(DSQuantError, match=f"{key} is an argument of the optimizer"):
        dsquant.AdamW([{"params": parameters((5,)), key: 1}])


@pytest.mark.filterwarnings("ignore:SGD is converting", "ignore:Lion is converting")
def test_state_loads_from_torchs_sgd_and_bitsandbytes_lion():
    import bitsandbytes

    for cls, source in [
        (dsquant.SGD, torch.optim.SGD(parameters((5000,)), 0.1, momentum=0.9, dampening=0.5)),
        (dsquant.Lion, bitsandbytes.optim.Lion8bit(parameters((5000,)))),
    ]:
        train(source, range(3))
        (twin,) = source.param_groups[0]["params"]
        param, before = torch.nn.Parameter(twin.detach().clone()), twin.detach().clone()
        optimizer = cls([param], bits=32)
        optimizer.load_state_dict(source.state_dict())
        assert floats(optimizer.state[param][cls.moments_of({})[0].name]).any()
        train(source, [3])
        train(optimizer, [3])
        assert (param - twin).norm() < 0.03 * (twin - before).norm()


@pytest.fixture(scope="module")
def gpt2():
    config = transformers.GPT2Config(vocab_size=99, n_positions=8, n_embd=64, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def roles(model, groups):
    names = {param: name.removeprefix("transformer.") for name, param in model.named_parameters()}
    return {
        (group.get("weight_decay"), group.get("bits")): sorted(names[p] for p in group["params"])
        for group in groups
    }


def test_groups_spare_norms_and_biases_and_widen_what_is_named(gpt2):
    groups = roles(gpt2, dsquant.parameter_groups(gpt2, float32="lm_head", no_decay=["wpe"]))
    assert groups.pop((None, 32)) == ["wte.weight"]  # tied to the head
    assert groups.pop((0.0, None)) == ["wpe.weight"]
    matrices = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert groups.pop((None, None)) == [f"h.0.{name}.weight" for name in matrices]
    assert len(groups.pop((0.0, 32))) == 10
    assert not groups


def test_a_config_splits_the_groups_that_it_is_given(gpt2):
    block = {"type": "DSQuantLion", "params": {"bits": 4, "groups": {"float32": ["Embedding"]}}}
    given = [{"params": gpt2.parameters(), "weight_decay": 0.3, "lr": 0.5}]
    optimizer = registry.build(block, given, gpt2)
    groups = roles(gpt2, optimizer.param_groups)
    assert list(groups) == [(0.3, 4), (0.3, 32), (0.0, 32)]
    assert groups[0.3, 32] == ["wpe.weight", "wte.weight"]
    assert {group["lr"] for group in optimizer.param_groups} == {0.5}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"float32": ["wtee"]}, "float32: unknown layer 'wtee'. Did you mean 'wte'"),
        ({"fp32": ["wte"]}, "unknown key 'fp32'"),
        ({"no_decay": 3}, "no_decay=3"),
        (["wte"], "should be true, or"),
    ],
)
def test_wrong_groups_in_a_config_are_named(gpt2, groups, message):
    with pytest.raises(DSQuantError, match=message):
        registry.build(
            {"type": "DSQuantSGD", "params": {"groups": groups}}, gpt2.parameters(), gpt2
        )


def test_a_class_covers_its_children_and_a_head_is_no_norm():
    class NormHead(torch.nn.Linear):
        pass

    model = torch.nn.Sequential(
        torch.nn.MultiheadAttention(8, 1, bias=False), NormHead(8, 8, bias=False)
    )
    assert roles(model, dsquant.parameter_groups(model, float32="MultiheadAttention")) == {
        (None, 32): ["0.in_proj_weight", "0.out_proj.weight"],
        (None, None): ["1.weight"],
    }
