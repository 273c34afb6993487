"""Weights that a DeepSpeed config quantizes, and what it refuses."""

import copy

import pytest
import torch
import torch.distributed as dist

import dsquant
from dsquant.errors import (
    ConfigError,
    DSQuantError,
    UnsupportedError,
)
from dsquant.weights import packing_of
from tests.engines.deepspeed_jobs import announcements
from tests.engines.zero_weight_jobs import (
    BLOCK,
    INT4,
    NVME,
    Network,
    assert_runs_like,
    logits,
    make_config,
    packed_bytes,
    quantized,
    set_up,
    start,
    swap_files,
    train,
    zero_init,
)
from tests.support import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


def built_partitioned(config):
    """As transformers loads: rank 0 writes each gathered parameter."""
    source = Network().bfloat16().state_dict()
    with zero_init(config):
        model = Network()
    for prefix, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        with set_up().zero.GatheredParameters(own, modifier_rank=0):
            if own and dist.get_rank() == 0:
                module._load_from_state_dict(source, f"{prefix}.", {}, True, [], [], [])
    return model


def after_zero_init(offload):
    expected = quantized()
    legacy = {"post_init_quant": {"blocks": INT4, "embed": INT4}}
    for blocks in [
        {"dsquant": BLOCK},
        {"weight_quantization": legacy},
        {"weight_quantization": {"quantized_initialization": INT4}},
    ]:
        config = make_config(offload=offload, **blocks)
        engine = start(built_partitioned(config), config)
        assert_runs_like(engine, logits(expected))
        assert_identical(packed_bytes(engine.module), packed_bytes(expected))
        if offload not in (None, "cpu"):  # also the head's own weight has gone, which tying dropped
            sizes = [file.stat().st_size for file in swap_files(engine)]
            assert sizes == [5120] * 5


@pytest.mark.parametrize("offload", [None, NVME], indirect=True)
def test_weights_that_zero_init_has_partitioned_are_quantized(ranks, offload):
    ranks(2).run(after_zero_init, offload)


def deepspeeds_own_settings():
    set_up()
    from deepspeed.inference.quantization import quantization, utils

    eight = {**INT4, "num_bits": 8, "group_dim": 0}
    config = make_config(dtype="fp16")
    config["weight_quantization"] = {"post_init_quant": {"blocks.0": INT4, "blocks.1": eight}}
    model, theirs = Network().half(), Network().half()
    assert quantization._init_group_wise_weight_quantization(model, config) is model
    ours = packed_bytes(start(model, config).module)
    assert ours.keys() == {"blocks.0", "blocks.1"}
    for name, settings in config["weight_quantization"]["post_init_quant"].items():
        weight = theirs.get_submodule(name).weight
        utils._quantize_param(weight, settings)
        assert torch.equal(ours[name], weight.data.view(torch.uint8))

    config = make_config(weight_quantization={"quantized_initialization": INT4})
    with zero_init(config):
        model = Network()
    assert model.blocks[0].weight.ds_tensor.nbytes == 128 * 128 * 36 // 64
    with (
        pytest.raises(ConfigError, match="blocks.0.weight: .* not finite"),
        set_up().zero.GatheredParameters(list(model.parameters()), modifier_rank=0),
    ):
        model.load_state_dict({"blocks.0.weight": torch.full((128, 128), torch.nan)}, strict=False)
    assert logits(start(model, config)).isfinite().all()


def test_weight_quantization_gives_deepspeeds_own_bytes(ranks):
    ranks(1).run(deepspeeds_own_settings)


def only_frozen():
    model = Network()
    model.blocks[1:3].requires_grad_(False)
    settings = {"weights": {"exclude": "blocks.2", "group_size": 32, "observer": "mse"}}
    train(start(model, make_config(trains=True, dsquant=settings)), range(2))
    observer = dsquant.observers.MSEObserver
    expected = quantized(include="blocks.1", group_size=32, observer=observer)
    assert_identical(packed_bytes(model), packed_bytes(expected))


def test_the_block_takes_only_frozen_layers_when_there_is_an_optimizer(ranks):
    ranks(1).run(only_frozen)


def weights(**settings):
    return make_config(dsquant={"weights": settings})


def post_init(**by_key):
    return make_config(weight_quantization={"post_init_quant": by_key})


REFUSALS = {
    "Did you mean 'dsquant'": make_config(ds_quant=BLOCK),
    "Did you mean 'weights'": make_config(dsquant={"weight": {}}),
    "Did you mean 'group_size'": weights(groupsize=64),
    "Did you mean 'symmetric'": weights(symetric=True),
    "Did you mean 'int4'": weights(format="int44"),
    "Did you mean 'blocks'": weights(include=["block"]),
    "group_size=0: should be greater": weights(group_size=0),
    "dsquant.weights should be an object": make_config(dsquant={"weights": "int4"}),
    "blocks.0: .*48": weights(group_size=48),
    "not both": {**post_init(blocks=INT4), "dsquant": BLOCK},
    "blocks.1 matches each": post_init(**{"blocks": INT4, ".1": INT4}),
    "num_bits=3": post_init(blocks={**INT4, "num_bits": 3}),
    "expert_parallel reads": make_config(dsquant=BLOCK, expert_parallel={"enabled": True}),
    "hybrid_engine": make_config(dsquant=BLOCK, hybrid_engine={"enabled": True}),
    **{
        f"{name} would change": make_config(
            zero={name.replace("use_", "stage3_use_"): True}, dsquant=BLOCK
        )
        for name in (
            "zero_quantized_weights",
            "zero_quantized_nontrainable_weights",
            "use_all_reduce_for_fetch_params",
        )
    },
}


def refused(config, message, damage=False):
    model = Network()
    if damage and dist.get_rank() == 1:
        model.blocks[3].weight.data[5, 5] = 1e5
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(DSQuantError, match=message):
        start(model, config)
    assert not any(map(packing_of, model.modules()))
    assert_identical(dict(model.state_dict()), dict(before))


@pytest.mark.parametrize("message", REFUSALS)
def test_a_mistake_is_named_on_every_rank_before_the_model_changes(ranks, message):
    ranks(2).run(refused, REFUSALS[message], message)


def test_a_weight_that_is_not_finite_on_one_rank_is_named_on_all(ranks):
    config = make_config(dtype="fp16", dsquant=BLOCK)
    ranks(2).run(refused, config, "blocks.3: .* not finite in torch.float16", damage=True)


def experts_on_each_rank():
    set_up()
    from deepspeed.moe.layer import MoE

    def build():
        moe = MoE(64, torch.nn.Linear(64, 64), num_experts=2, ep_size=2)
        return torch.nn.ModuleDict({"moe": moe, "out": torch.nn.Linear(64, 64)})

    for model, blocks in [(dsquant.quantize_weights(build()), {}), (build(), {"dsquant": BLOCK})]:
        with pytest.raises(UnsupportedError, match="moe has other experts on each rank"):
            start(model, make_config(0, "fp32", **blocks))
    settings = {"weights": {"exclude": "deepspeed_experts"}}
    assert packing_of(start(build(), make_config(0, "fp32", dsquant=settings)).module.out)


def test_experts_that_differ_between_ranks_are_refused(ranks):
    ranks(2).run(experts_on_each_rank)


def misspelt_key():
    with announcements() as lines:
        start(Network(), post_init(embed=INT4, blokcs=INT4))
    return lines


def test_a_post_init_key_that_matches_nothing_is_announced(ranks):
    (lines,) = ranks(1).run(misspelt_key)
    assert [line.split()[-1] for line in lines if "no frozen layer" in line] == ["'blokcs'"]


def policy_and_reference():
    with announcements() as lines:
        engines = [start(Network(), make_config(trains=t, dsquant=BLOCK)) for t in (True, False)]
    return lines, [any(map(packing_of, engine.module.modules())) for engine in engines]


def test_one_block_leaves_a_trained_model_alone_and_packs_its_reference(ranks):
    lines, packed = ranks(2).run(policy_and_reference)[0]
    assert packed == [False, True]
    assert sum("no frozen layer" in line for line in lines) == 1
