import functools

import pytest
import torch

import dsquant
from dsquant import DSQuantError
from tests.engines.deepspeed_jobs import Network, make_config, start, train
from tests.support import assert_identical, deepspeed_has
from tests.support import train as step

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


def refused(config, message, **arguments):
    model = Network()
    with pytest.raises(DSQuantError, match=message):
        start(config, model=model, **arguments)
    assert_identical(dict(model.state_dict()), dict(Network().state_dict()))


def offloading(**options):
    return make_config(3, "bf16", zero={"offload_optimizer": {"device": "cpu", **options}})


def optimizer_block(**block):
    return {**make_config(3, "bf16"), "optimizer": block}


MODES = {
    "zenflow": make_config(2, offload=True, zero={"zenflow": {}}),
    "reflow": make_config(3, "bf16", offload=True, zero={"reflow": {}}),
    "super_offload": offloading(super_offload=True),
    "ratio": offloading(ratio=0.5),
    "nvme.* needs ZeRO stage 3": make_config(
        2, zero={"offload_optimizer": {"device": "nvme", "nvme_path": "unused"}}
    ),
    "needs offload_optimizer.nvme_path": offloading(device="nvme"),
    "buffer_count is 1, and 2 buffers are needed": offloading(
        device="nvme", nvme_path="unused", buffer_count=1, pipeline_read=True
    ),
    "fp16_master_weights_and_grads": {
        **make_config(2, offload=True),
        "fp16": {"enabled": True, "fp16_master_weights_and_grads": True},
    },
    "offload_opt_states": {**make_config(3), "compile": {"offload_opt_states": True}},
    "elastic_checkpoint": make_config(2, zero={"elastic_checkpoint": True}),
    "load_universal": {**make_config(2), "checkpoint": {"load_universal": True}},
}
MISTAKES = {
    "bits=5: should be 4, 8 or 32": make_config(3, "bf16", bits=5),
    "lr='auto'": make_config(3, "bf16", lr="auto"),
    "'bitz'. Did you mean 'bits'": make_config(3, "bf16", bitz=4),
    "gradient_release does not work": make_config(3, "bf16", gradient_release=True),
    "unknown key 'torch_adam'": make_config(3, "bf16", torch_adam=True),
    "Did you mean 'DSQuantAdamW'": optimizer_block(type="DSQuantAdamWW"),
    "'parms'. Did you mean 'params'": optimizer_block(type="DSQuantAdamW", parms={}),
    'bits belongs inside "params"': optimizer_block(type="DSQuantAdamW", bits=4),
}


@pytest.mark.parametrize("message", [*MODES, *MISTAKES])
def test_the_cause_is_named_on_every_rank_before_the_model_is_touched(ranks, message):
    ranks(2).run(refused, {**MODES, **MISTAKES}[message], message)


@pytest.mark.parametrize("mode", ["ratio", "zenflow"])
def test_a_client_instance_is_refused_alike(ranks, mode):
    config = {key: value for key, value in MODES[mode].items() if key != "optimizer"}
    ranks(2).run(refused, config, mode, client=dsquant.AdamW)


def test_a_client_that_would_replace_the_named_optimizer_is_refused(ranks):
    ranks(2).run(
        refused, make_config(2), "the SGD passed.*would replace it", client=torch.optim.SGD
    )
    ranks(2).run(
        refused, make_config(2), "would replace it", optimizer=functools.partial(torch.optim.SGD)
    )


def with_state(groups):
    optimizer = dsquant.AdamW(groups, lr=0)
    step(optimizer, [0])
    return optimizer


def test_state_that_zero_would_drop_is_refused(ranks):
    ranks(2).run(refused, make_config(2, name=None), "already has state", client=with_state)


def after_a_frozen_group():
    model = Network()
    first, *rest = model.parameters()
    groups = [{"params": [first.requires_grad_(False)], "lr": 0.0}, {"params": rest, "lr": 0.01}]
    config = make_config(3, name=None)
    del config["scheduler"]
    if not deepspeed_has("0.19.6"):
        with pytest.raises(DSQuantError, match="all of group 0 is frozen"):
            start(config, model=model, optimizer=dsquant.AdamW(groups))
        return
    engine = start(config, model=model, optimizer=dsquant.AdamW(groups))
    before = rest[0].ds_tensor.clone()
    train(engine, range(1))
    assert (rest[0].ds_tensor - before).abs().max() == pytest.approx(0.01, rel=0.1)


def test_a_frozen_group_never_lends_its_settings_to_the_next(ranks):
    ranks(2).run(after_a_frozen_group)


def sparse_embedding():
    model = torch.nn.EmbeddingBag(300, 20, sparse=True)
    config = {**make_config(0), "gradient_accumulation_steps": 1}
    engine = start({**config, "gradient_clipping": 0}, model=model)
    engine.backward(engine(torch.tensor([[1, 2]])).sum())
    with pytest.raises(DSQuantError, match="is sparse"):
        engine.step()


def test_a_sparse_gradient_is_named(ranks):
    ranks(2).run(sparse_embedding)


def stock_job():
    config = {
        **make_config(2, zero={"elastic_checkpoint": True}),
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    }
    engine = start(config)
    train(engine, range(2))
    return type(engine.basic_optimizer)


def test_jobs_without_dsquant_pass_through(ranks):
    assert ranks(2).run(stock_job) == [torch.optim.AdamW] * 2
