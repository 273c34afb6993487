"""Inference and LoRA under DeepSpeed, against the same quantized model in memory."""

import copy
import weakref

import pytest
import torch

from dsquant.errors import (
    UnsupportedError,
)
from dsquant.formats.packing import FORMATS
from tests.engines.zero_weight_jobs import (
    BLOCK,
    DTYPES,
    NVME,
    TOKENS,
    Network,
    assert_runs_like,
    logits,
    lora_engine,
    loss_of,
    make_config,
    packed_bytes,
    quantized,
    scramble,
    set_up,
    start,
    swap_files,
    train,
    with_lora,
)
from tests.nvme import needs_nvme
from tests.support import assert_identical, deepspeed_has

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed_versions]


def same_logits(offload):
    for dtype in DTYPES:
        model = scramble(quantized(dtype))
        codes = model.embed.weight.parts["codes"].view(DTYPES[dtype])
        tiny = torch.finfo(codes.dtype).tiny
        assert codes.isnan().any()
        assert ((codes != 0) & (codes.abs() < tiny)).any()
        expected, before = logits(model), packed_bytes(model)
        engine = start(model, make_config(3, dtype, offload))
        assert_runs_like(engine, expected)
        assert all(param.numel() == 0 for param in model.parameters() if param.ds_numel > 200)
        if offload not in (None, "cpu"):
            assert len(swap_files(engine)) == 5
        assert_identical(packed_bytes(model), before)


@pytest.mark.parametrize("count", [1, 2])
def test_sharded_and_swapped_models_give_the_same_logits(ranks, count, offload):
    ranks(count).run(same_logits, offload)


def other_formats(folder):
    cases = [(format, {}) for format in FORMATS if format != "int4"]
    cases += [("int4", {"symmetric": True}), ("int8", {"group_dim": 0, "include": "blocks"})]
    for format, options in cases:
        expected = logits(quantized("bf16", format, **options))
        settings = {"format": format, "include": "*", **options}
        config = make_config(offload=folder, dsquant={"weights": settings})
        assert_runs_like(start(Network(), config), expected)


@needs_nvme
def test_the_block_takes_every_format_to_nvme(ranks, tmp_path):
    ranks(2).run(other_formats, tmp_path)


def lora(stage, dtype, offload):
    """From float32 weights, so that the engine also casts the model."""
    model = with_lora(scramble(quantized("fp32")))
    before, plain = packed_bytes(model), copy.deepcopy(model).to(DTYPES[dtype])
    config = make_config(stage, dtype, offload, trains=True)
    engine = start(model, config, model_parameters=list(model.parameters()))
    losses = train(engine, range(4))

    adapters = [param for param in plain.parameters() if param.requires_grad]
    masters = [param.detach().float().requires_grad_() for param in adapters]
    optimizer, expected = torch.optim.AdamW(masters, lr=0.01), []
    if stage == 0 and dtype != "fp32":  # DeepSpeed's wrapper makes the state with a step of zeros
        for master in masters:
            master.grad = torch.zeros_like(master)
        optimizer.step()
    for step in range(4):
        expected.append(loss := loss_of(plain, step))
        for master, grad in zip(masters, torch.autograd.grad(loss, adapters), strict=True):
            master.grad = grad.float()
        optimizer.step()
        for adapter, master in zip(adapters, masters, strict=True):
            adapter.data.copy_(master)
    assert losses == pytest.approx(
        torch.stack(expected).tolist(), rel=1e-5 if dtype == "fp32" else 3e-3
    )
    assert losses[-1] < 0.95 * losses[0]
    assert_identical(packed_bytes(model), before)


def test_lora_trains_as_without_zero_3(ranks, offload):
    ranks(2).run(lora, 3, "bf16" if offload == "cpu" else "fp32", offload)


@pytest.mark.parametrize(
    ("stage", "dtype"), [(0, "fp32"), (0, "fp16"), (0, "bf16"), (1, "bf16"), (2, "fp16")]
)
@pytest.mark.sampled
def test_lower_stages_leave_the_bytes_alone(ranks, stage, dtype):
    ranks(2).run(lora, stage, dtype, None)


def listed_in_an_optimizer():
    model = Network().requires_grad_(False)
    model.norm.requires_grad_(True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    engine = start(model, make_config(0, "fp16", dsquant=BLOCK), optimizer=optimizer)
    train(engine, range(2))
    assert_identical(packed_bytes(model), packed_bytes(quantized("fp16")))
    assert max(param.numel() for param in optimizer.param_groups[0]["params"]) == 128


def test_an_optimizer_lets_go_of_the_replaced_weights(ranks):
    ranks(1).run(listed_in_an_optimizer)


def settings_that_cast():
    model = scramble(quantized("fp16"))
    model._keep_in_fp32_modules = ["blocks.1.weight"]
    expected = logits(model)
    assert_runs_like(start(model, make_config(3, "fp16")), expected)

    model = scramble(quantized("fp32"))
    before = packed_bytes(model)
    autocast = {"enabled": True, "dtype": "bfloat16"}
    engine = start(model, make_config(3, "fp32", torch_autocast=autocast))
    seen = []
    model.blocks[0].register_forward_hook(
        lambda layer, *_: seen.append(layer.weight.to_flat(torch.uint8)), prepend=True
    )
    logits(engine)
    assert torch.equal(seen[0], before["blocks.0"])

    model = scramble(quantized("bf16"))
    expected = logits(model)
    set_up().zero.Init(module=model, config_dict_or_path=make_config())
    with pytest.raises(UnsupportedError, match="partitioned as torch.bfloat16.*torch.float16"):
        start(model, make_config(3, "fp16"))
    assert_runs_like(start(model, make_config()), expected)


def test_no_cast_reaches_the_bytes(ranks):
    ranks(2).run(settings_that_cast)


def as_without_deepspeed(offload):
    """ZeRO-3 replaces functional.linear for the whole process, so the oracle gets torch's back."""
    for format, options in [("int4", {}), ("mxfp4", {"activations": True})]:
        model = quantized("bf16", format, **options)
        inputs = TOKENS, TOKENS[:1, :1]
        with pytest.MonkeyPatch.context() as patch, torch.no_grad():
            patch.setattr(torch.nn.functional, "linear", torch._C._nn.linear)
            expected = list(map(model, inputs))
        engine = start(model, make_config(offload=offload))
        assert torch.nn.functional.linear is not torch._C._nn.linear or not deepspeed_has("0.19.6")
        with torch.no_grad():
            assert_identical(list(map(engine, inputs)), expected)

    zero = {"max_reuse_distance": 0}
    engine, gathered = lora_engine(make_config(offload=offload, trains=True, zero=zero)), []
    engine.module.blocks[2].base_layer.register_forward_hook(
        lambda layer, *_: gathered.append(
            weakref.ref(layer.weight.flat_parameter.untyped_storage())
        ),
        prepend=True,
    )
    loss = loss_of(engine, 0)
    assert [storage() for storage in gathered] == [None]
    engine.backward(loss)

    layer, inputs = engine.module.lm_head, torch.ones(9, 128).bfloat16().requires_grad_()
    with set_up().zero.GatheredParameters(list(layer.parameters())):  # where no hook sees it
        outputs = torch.nn.functional.linear(inputs, layer.weight)
        expected = torch.ones_like(outputs) @ layer.weight.dequantize()
    assert_identical(torch.autograd.grad(outputs.sum(), inputs)[0], expected)
    assert not layer.weight.numel()


@pytest.mark.parametrize("offload", [None, NVME], indirect=True)
def test_zero_3_multiplies_packed_rounds_inputs_and_frees_what_it_gathered(ranks, offload):
    ranks(2).run(as_without_deepspeed, offload)
