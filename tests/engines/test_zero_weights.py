"""Quantized weights under DeepSpeed. One module, so that all cases share their ranks."""

import copy
import gc
import inspect
import os
import re
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
import transformers

import dsquant
from dsquant.cli import main
from dsquant.errors import (
    CheckpointError,
    ConfigError,
    DSQuantError,
    SwapError,
    UnsupportedError,
)
from dsquant.kernels.packing import FORMATS
from dsquant.weights import packing_of
from tests.engines.zero_weight_jobs import (
    DTYPES,
    Network,
    assert_runs_like,
    logits,
    loss_of,
    make_config,
    packed_bytes,
    quantized,
    scramble,
    set_up,
    start,
    swap_files,
    swapped_bytes,
    train,
    with_lora,
    zero_init,
)
from tests.hf import support as hf
from tests.nvme import file_size_limit, needs_nvme
from tests.support import ROOT, assert_identical

pytestmark = pytest.mark.slow

NVME = pytest.param("nvme", marks=needs_nvme)
BLOCK = {"weights": {"include": "*"}}
INT4 = {"num_bits": 4, "group_size": 64, "group_dim": 1, "symmetric": False}


@pytest.fixture(params=[None, "cpu", NVME])
def offload(request, tmp_path):
    return tmp_path / "nvme" if request.param == "nvme" else request.param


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
    "found no frozen layer": make_config(trains=True, dsquant=BLOCK),
    "not both": {**post_init(blocks=INT4), "dsquant": BLOCK},
    "blocks.1 matches each": post_init(**{"blocks": INT4, ".1": INT4}),
    "num_bits=3": post_init(blocks={**INT4, "num_bits": 3}),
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


def lora_engine(config, format="int4", seed=0, **options):
    torch.manual_seed(seed)
    model = quantized("bf16", format, **options)
    for weight in model.parameters():  # a base of its own for each seed
        if hasattr(weight, "parts"):
            weight.parts["codes"].add_(seed)
    return start(with_lora(model), config)


def resumes(stage, offload, folder):
    config = make_config(stage, offload=offload, trains=True)
    first = lora_engine(config, seed=1)
    train(first, range(2))
    first.save_checkpoint(folder, "whole")
    first.save_checkpoint(folder, "adapters", exclude_frozen_parameters=True)
    expected = train(first, range(2, 3))

    second = lora_engine(config, seed=2)
    _, client_state = second.load_checkpoint(folder, "whole")
    assert "dsquant_weights" not in client_state
    assert train(second, range(2, 3)) == expected
    second.load_checkpoint(folder, "adapters", load_module_strict=False)
    assert train(second, range(2, 3)) == expected

    other = lora_engine(config, include="blocks", group_dim=0)  # as many bytes, in another order
    before = packed_bytes(other.module)
    with pytest.raises(CheckpointError, match=r"blocks.0.base_layer.weight was saved as .*dim=1"):
        other.load_checkpoint(folder, "whole")
    assert_identical(packed_bytes(other.module), before)


@needs_nvme
def test_zero_3_resumes_exactly_into_an_engine_with_other_weights(ranks, tmp_path):
    ranks(2).run(resumes, 3, tmp_path / "nvme", str(tmp_path / "saved"))


@pytest.mark.parametrize("stage", [1, 2])
def test_lower_stages_resume_exactly(ranks, stage, tmp_path):
    ranks(2).run(resumes, stage, None, str(tmp_path))


def saves_16_bits(stage, offload, folder):
    zero = {"stage3_gather_16bit_weights_on_model_save": True}
    engine = start(quantized(), make_config(stage, offload=offload, trains=True, zero=zero))
    assert engine.save_16bit_model(folder)
    dist.barrier()
    saved = torch.load(folder / "pytorch_model.bin", weights_only=True)
    assert_identical(dict(saved), dict(dsquant.dequantize_weights(quantized()).state_dict()))
    assert saved["embed.weight"].data_ptr() == saved["lm_head.weight"].data_ptr()
    assert_runs_like(engine, logits(quantized()))


@pytest.mark.parametrize(
    ("count", "stage", "offload"),
    [(2, 2, None), (2, 3, None), pytest.param(1, 3, "nvme", marks=needs_nvme)],
    indirect=["offload"],
)
def test_a_16_bit_save_holds_the_decoded_weights(ranks, count, stage, offload, tmp_path):
    ranks(count).run(saves_16_bits, stage, offload, tmp_path)


def file_sizes(folder):
    plain = start(Network(512), make_config(offload=folder / "bf16"))
    config = make_config(offload=folder / "int4", dsquant=BLOCK)
    with zero_init(config):
        model = Network(512)
    packed = start(model, config)
    assert len(swap_files(packed)) == len(swap_files(plain))
    return swapped_bytes(folder / "int4") / swapped_bytes(folder / "bf16")


@needs_nvme
def test_swap_files_take_at_most_three_tenths_of_bf16s(ranks, tmp_path):
    assert 0.28 < ranks(2).run(file_sizes, tmp_path)[0] <= 0.30


def sharing(folder):
    def folders():
        gc.collect()
        dist.barrier()
        found = len(os.listdir(folder))
        dist.barrier()
        return found

    set_up()
    models = quantized(), scramble(quantized()), Network().bfloat16()
    expected = [logits(model) for model in models]
    engines = [start(model, make_config(offload=folder)) for model in models]
    for engine, wanted in zip(engines, expected, strict=True):
        assert_runs_like(engine, wanted)
    assert folders() == 3 * dist.get_world_size()
    for engine in engines:
        engine.destroy()
    del models, engines, engine
    assert folders() == 0


@needs_nvme
def test_engines_share_a_path_and_clean_up(ranks, tmp_path):
    ranks(2).run(sharing, tmp_path)


def two_contexts(folder):
    config, halves = make_config(offload=folder), []
    for _ in range(2):
        with zero_init(config):
            halves.append(torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(2))))
    model = torch.nn.Sequential(halves[0][0], halves[1][0], halves[0][1], halves[1][1])
    inputs = torch.randn(2, 128).bfloat16()
    with set_up().zero.GatheredParameters(list(model.parameters())), torch.no_grad():
        expected = model(inputs)
    engine = start(model, config)
    for _ in range(4):
        torch.testing.assert_close(engine(inputs), expected)


@needs_nvme
def test_a_model_may_come_from_two_zero_inits(ranks, tmp_path):
    ranks(2).run(two_contexts, tmp_path)


def few_buffers(folder):
    """DeepSpeed keeps what the backward pass will need, and each keeps its buffer meanwhile."""
    expected = train(lora_engine(make_config(trains=True)), range(3))
    offload = {"nvme_path": folder, "buffer_count": 1}
    for zero in ({}, {"param_persistence_threshold": 10**6}):
        engine = lora_engine(make_config(offload=offload, trains=True, zero=zero))
        assert train(engine, range(3)) == expected


@needs_nvme
def test_one_buffer_is_enough(ranks, tmp_path):
    ranks(2).run(few_buffers, tmp_path)


def small_buffer(folder):
    def config(size):
        return make_config(offload={"nvme_path": folder, "buffer_size": size})

    with pytest.raises(ConfigError, match=r"buffer_size is 100, and embed.weight needs") as error:
        start(quantized(), config(100))
    needed = int(re.search(r"needs (\d+)", str(error.value))[1])
    with pytest.raises(ConfigError, match=f"needs {needed}"):
        start(quantized(), config(needed - 1))
    assert_runs_like(start(quantized(), config(needed)), logits(quantized()))
    wide = make_config(offload=folder)  # larger than the buffers are at first
    assert_runs_like(start(Network(768), wide), logits(Network(768).bfloat16()))


@needs_nvme
def test_too_small_a_buffer_gives_the_size_that_serves(ranks, tmp_path):
    ranks(2).run(small_buffer, tmp_path)


def cannot_write(folder):
    (folder / "file").touch()
    own = folder / "file" / "nvme" if dist.get_rank() == 1 else folder
    with pytest.raises(SwapError, match=re.escape(str(folder / "file" / "nvme"))):
        start(quantized(), make_config(offload=own))
    with (
        pytest.raises(SwapError, match=f"cannot write 5120 bytes .*{re.escape(str(folder))}"),
        file_size_limit(4096 if dist.get_rank() == 1 else 2**40),
    ):
        start(quantized(), make_config(offload=folder))


@needs_nvme
def test_an_unwritable_folder_or_a_full_disk_on_one_rank_is_named_on_all(ranks, tmp_path):
    ranks(2).run(cannot_write, tmp_path)


def damaged_files(folder):
    expected = logits(quantized())
    for damage, message in [
        (os.remove, "No such file"),
        (lambda f: os.truncate(f, 1024), "has 1024"),
    ]:
        engine = start(quantized(), make_config(offload=folder, zero={"max_reuse_distance": 0}))
        assert_runs_like(engine, expected)
        file = swap_files(engine)[2]
        shutil.copy(file, folder / "copy")
        damage(file)
        for _ in range(2):
            with pytest.raises(SwapError, match=f"{re.escape(str(file))}.*{message}"):
                logits(engine)
        shutil.copy(folder / "copy", file)
        assert_runs_like(engine, expected)


@needs_nvme
def test_a_missing_or_short_swap_file_is_named(ranks, tmp_path):
    ranks(1).run(damaged_files, tmp_path)


def failed_saves(folder):
    config, saved = make_config(offload=folder / "nvme", trains=True), str(folder / "saved")
    engine = lora_engine(config)
    train(engine, range(1))
    engine.save_checkpoint(saved, "good")
    expected = train(engine, range(1, 3))
    with (
        pytest.raises(CheckpointError, match="full/zero_pp_rank_1.*disk"),
        file_size_limit(4096 if dist.get_rank() == 1 else 2**40),
    ):
        engine.save_checkpoint(saved, "full")
    if dist.get_rank() == 1:
        swap_files(engine)[0].unlink()
    with pytest.raises(SwapError, match="rank1/.*swp"):
        engine.save_checkpoint(saved, "lost")
    with pytest.raises(SwapError, match="cannot write"), file_size_limit(4096):
        engine.load_checkpoint(saved)
    with pytest.raises(SwapError, match="No such file"):  # and not a mix of two weights
        logits(engine)
    engine.load_checkpoint(saved)
    assert train(engine, range(1, 3)) == expected


@needs_nvme
def test_the_last_checkpoint_outlives_a_failed_save_and_a_lost_swap_file(ranks, tmp_path):
    ranks(2).run(failed_saves, tmp_path)


def without_the_import():
    deepspeed = set_up()
    hooks = [
        (deepspeed.DeepSpeedEngine, "_configure_expert_parallel"),
        (deepspeed.zero.Init, "_convert_to_zero_parameters"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in hooks:
            patch.setattr(owner, name, inspect.unwrap(getattr(owner, name)))
        patch.delitem(sys.modules, "dsquant.deepspeed")
        for stage, dtype in [(0, "fp32"), (0, "bf16"), (2, "fp16"), (3, "fp32"), (3, "bf16")]:
            with pytest.raises(UnsupportedError, match="import dsquant.deepspeed"):
                config = make_config(stage, dtype, trains=True)
                deepspeed.initialize(model=quantized("fp32"), config=config)


def test_a_forgotten_import_is_named(ranks):
    ranks(1).run(without_the_import)


def version_1():
    engine = start(torch.nn.Linear(64, 3).requires_grad_(False), make_config(dsquant=BLOCK))
    saved = torch.load(ROOT / "tests/fixtures/zero_weights_v1.pt", weights_only=True)
    engine.load_module_state_dict(copy.deepcopy(saved))
    ramp = torch.arange(64, dtype=torch.bfloat16) % 16
    assert torch.equal(engine(torch.eye(64).bfloat16()), ramp[:, None].expand(64, 3))
    saved["dsquant_weights"]["weight"]["version"] = 99
    with pytest.raises(CheckpointError, match="weight has format version 99"):
        engine.load_module_state_dict(saved)


def test_a_model_file_of_version_1_loads(ranks):
    ranks(1).run(version_1)


def saves(folder):
    engine = lora_engine(make_config(offload=folder / "nvme", trains=True), seed=1)
    train(engine, range(1))
    engine.save_checkpoint(str(folder / "two"))
    return logits(engine)


def loads(folder):
    engine = lora_engine(make_config(trains=True), seed=2)
    engine.load_checkpoint(str(folder / "one"))
    return logits(engine)


@needs_nvme
def test_a_checkpoint_is_converted_to_another_number_of_ranks(ranks, tmp_path):
    expected = ranks(2).run(saves, tmp_path)[0]
    assert main(["convert", str(tmp_path / "two"), str(tmp_path / "one"), "--world-size", "1"]) == 0
    assert torch.equal(ranks(1).run(loads, tmp_path)[0], expected)


def generated(model):
    settings = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    output = model.generate(
        hf.TOKENS[:1], output_logits=True, return_dict_in_generate=True, **settings
    )
    return torch.stack(output.logits)


def streamed(folder, family, config):
    set_up()
    place, unpartitioned = dsquant.deepspeed.Partitioner(config), []

    def watching(model, name, parameter):
        whole = [param for param in model.parameters() if param.numel() and not param.is_meta]
        unpartitioned.append(len(whole))
        place(model, name, parameter)

    model = dsquant.load_model(folder / family, include="*", dtype=place.dtype, place=watching)
    assert set(unpartitioned) == {1}
    for param in model.parameters():
        assert param.ds_tensor.ds_numel == -(-param.ds_numel // dist.get_world_size())
    return model, dsquant.load_model(folder / family, include="*", dtype=place.dtype)


def generates(folder, dtype):
    config = make_config(dtype=dtype, offload=folder / "nvme", trains=True)
    config["train_batch_size"] = config["zero_optimization"]["stage3_max_live_parameters"] = "auto"
    model, whole = streamed(folder, "tied", config)
    engine = dsquant.deepspeed.inference_engine(model, config)
    assert swap_files(engine)
    assert torch.equal(generated(engine.module), generated(whole))
    with torch.inference_mode():
        assert torch.equal(generated(engine.module), generated(whole))
    decoded = hf.logits(dsquant.dequantize_weights(whole))
    torch.testing.assert_close(hf.logits(engine.module), decoded, rtol=0, atol=0.02)


@needs_nvme
@pytest.mark.parametrize(("count", "dtype"), [(1, "fp32"), (2, "bf16"), (1, "fp16")])
def test_a_model_is_loaded_into_its_partitions_and_generates(ranks, count, dtype, tmp_path):
    hf.tiny("tied").save_pretrained(tmp_path / "tied")
    ranks(count).run(generates, tmp_path, dtype)


def streamed_lora(folder, family, reentrant):
    import peft

    config, losses = make_config(offload=folder / "nvme", trains=True), []
    for model in streamed(folder, family, config):
        torch.manual_seed(2)
        settings = peft.LoraConfig(
            r=4, target_modules="all-linear", fan_in_fan_out=family == "gpt2"
        )
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model = peft.get_peft_model(model, settings).train()
        engine = start(model, make_config(2, trains=True) if losses else config)
        losses.append([])
        for _ in range(4):
            engine.backward(loss := engine(hf.TOKENS, labels=hf.TOKENS).loss)
            engine.step()
            losses[-1].append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert losses[0][-1] < 0.98 * losses[0][0]


@needs_nvme
@pytest.mark.parametrize(("family", "reentrant"), [("llama", False), ("gpt2", True)])
def test_lora_recomputes_activations_over_a_streamed_model(ranks, family, reentrant, tmp_path):
    hf.tiny(family).save_pretrained(tmp_path / family)
    ranks(2).run(streamed_lora, tmp_path, family, reentrant)


def from_pretrained(folder):
    set_up()
    expected = generated(dsquant.load_model(folder, include="*", dtype=torch.bfloat16))
    for blocks in [{"dsquant": BLOCK}, {"weight_quantization": {"quantized_initialization": INT4}}]:
        config = make_config(offload=folder / "nvme", **blocks)
        in_force = transformers.integrations.HfDeepSpeedConfig(config)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        del in_force
        engine = start(model, config)
        assert torch.equal(generated(model), expected)
        swapped = [param for param in model.parameters() if param.ds_tensor.final_location]
        assert all(param.dsquant_layout for param in swapped)
        assert len(swap_files(engine)) == len(swapped) > 0


@needs_nvme
def test_transformers_own_zero_3_loading_leaves_nothing_unquantized(ranks, tmp_path):
    hf.tiny("tied", vocab_size=128).save_pretrained(tmp_path)
    ranks(2).run(from_pretrained, tmp_path)


def test_a_killed_jobs_folder_is_removed_and_a_running_jobs_is_not(tmp_path):
    from dsquant.deepspeed.swap_folders import SwapFolder

    running = SwapFolder(tmp_path, "nvme_path")
    (running.path / "file").touch()
    abandoned = shutil.copytree(running.path, f"{running.path}x")  # nobody holds its lock
    (tmp_path / "other").mkdir()
    new = SwapFolder(tmp_path, "nvme_path")
    assert not os.path.exists(abandoned)
    assert set(tmp_path.iterdir()) == {running.path, new.path, tmp_path / "other"}
    assert (running.path / "file").exists()
