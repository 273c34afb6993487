"""On a resume, each key of a config takes effect or is refused by name.

The keys come from the schemas, so a new one fails here until it has been given a place.
"""

import copy
import inspect
import json
import warnings

import pytest
import torch
import torch.distributed as dist

from dsquant import DSQuantError, config, memory_report
from dsquant.cli.train.fsdp_settings import Settings
from dsquant.hf.lora import LoraSettings
from dsquant.optim.build import arguments as options
from dsquant.optim.build import registry
from dsquant.optim.build.replace import OptimizerBlock
from dsquant.weights.settings import WeightSettings
from tests.engines.deepspeed_jobs import Network
from tests.recipes.commands import metrics, train_in_rank
from tests.support import assert_identical

pytestmark = pytest.mark.slow

ADAMW = {"type": "DSQuantAdamW", "params": {"lr": 0.003}}
FSDP = {"strategy": "fsdp2", "micro_batch_size": 2, "gradient_clipping": 1.0, "optimizer": ADAMW}
ZERO = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "optimizer": ADAMW,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**5},
}


def edit(settings, changes):
    """A copy with these dotted keys set. None removes one."""
    settings = copy.deepcopy(settings)
    for path, value in changes.items():
        *parents, key = path.split(".")
        block = settings
        for parent in parents:
            block = block.setdefault(parent, {})
        block.pop(key) if value is None else block.update({key: value})
    return settings


def another(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value // 2 if value > 1 else value + 1
    return value / 2 or 0.25


class Job:
    """A run of the recipe, in a rank, and its resumes."""

    def __init__(self, folder, arguments, settings, steps=1):
        self.folder, self.arguments, self.settings = folder, arguments, settings
        self.output = folder / "run"
        assert self.run(settings, "--steps", steps) is None

    def run(self, settings, *flags):
        path = self.folder / f"config-{dist.get_rank()}.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(settings))
        flag = "--config" if "strategy" in settings else "--deepspeed_config"
        return train_in_rank(flag, path, *self.arguments, "--output", self.output, *flags)

    def resume(self, changes, steps=2):
        return self.run(edit(self.settings, changes), "--resume", "--steps", steps)

    def refuses(self, changes, name=None):
        """Several keys at once, if the message must name each."""
        message = self.resume(changes) or "resumed"
        for key in [name] if name else changes:
            assert key in message, (key, message)


OPTIMIZER_REFUSED = {
    "lr": 0.1,
    "betas": [0.5, 0.6],
    "eps": 0.1,
    "weight_decay": 0.2,
    "seed": 3,
    "maximize": True,
    "amsgrad": True,
    "master_bits": 24,
    "min_8bit_size": 16,
    "groups": True,
}
# `paged` and `gradient_release` are in no checkpoint. `bits` is seen below to take effect.
OPTIMIZER_TAKEN = {"bits", "paged", "gradient_release"}


def test_every_key_of_every_optimizer_is_compared_or_taken():
    for name, cls in registry.CLASSES.items():
        keys = {*inspect.signature(cls).parameters, *options.KEYWORDS} - {"params", "compatibility"}
        compared = registry.check({"type": name}).defaults.keys() | OPTIMIZER_REFUSED.keys()
        # The peers' spellings, and arguments that have one valid value or no effect.
        keys -= {"process_group"}  # which no config can hold
        keys -= {*options._SYNONYMS, *options._FIXED, "block_size"}
        assert keys - {"foreach", "fused", "capturable"} <= compared | OPTIMIZER_TAKEN, name
    assert {*OptimizerBlock.model_fields} <= {
        *OPTIMIZER_REFUSED,
        *OPTIMIZER_TAKEN,
        "float32",
        "no_decay_split",  # which only Trainer reads
    }
    assert {*config.OptimizerOptions.model_fields} <= {*OPTIMIZER_REFUSED, *OPTIMIZER_TAKEN}


def keys_of_both_engines(folder, arguments, settings):
    job, is_fsdp = Job(folder / "full", arguments, settings), "strategy" in settings
    job.refuses({f"optimizer.params.{key}": value for key, value in OPTIMIZER_REFUSED.items()})
    job.refuses({"optimizer.type": "DSQuantAdam"})
    if dist.get_rank() == 0:  # as dsquant 0.1.0 wrote it
        manifest = job.output / "checkpoints/step-1/recipe.json"
        fields = json.loads(manifest.read_text())
        del fields["settings"]["optimizer.params.amsgrad"]
        manifest.write_text(json.dumps(fields))
    job.refuses({"optimizer.params.amsgrad": True})
    job.refuses({"lora": {}}, "lora off, and this run has on")
    if is_fsdp:
        job.refuses({"precision": "bf16", "warmup_steps": 3, "accumulation_steps": 2})
        job.refuses({"micro_batch_size": 1, "batch_size": 8})
        job.refuses({"strategy": "fsdp1", "use_orig_params": False})
    else:
        job.refuses({"bf16.enabled": True, "gradient_accumulation_steps": 2})
        job.refuses({"train_micro_batch_size_per_gpu": 1, "train_batch_size": 8})
        job.refuses({"dsquant.optimizer.float32": "wte"})
        job.refuses({"scheduler.type": "WarmupLR"})
        job.refuses({"checkpoint.load_universal": True})
        job.refuses(
            {"optimizer.type": "AdamW", "optimizer.params.torch_adam": True}, "optimizer.type"
        )

    def state_bytes():
        dist.barrier()
        return json.loads((job.output / "summary.json").read_text())["state_bytes_per_parameter"]

    before = state_bytes()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert job.resume({"optimizer.params.bits": 4}) is None
    assert "state to 4 bits" in str([each.message for each in caught])
    assert state_bytes() < before - 0.5

    weights = "weights" if is_fsdp else "dsquant.weights"
    adapted = edit(settings, {"lora": {}, weights: {"format": "int8", "group_size": 32}})
    job = Job(folder / "lora", arguments, adapted)
    adapters = {"rank": 2, "alpha": 3, "dropout": 0.5, "targets": ["c_fc"]}
    formats = {"format": "int4", "group_size": 64, "include": ["mlp"], "exclude": ["c_fc"]}
    formats |= {"observer": "mse", "experts": False}
    assert adapters.keys() == LoraSettings.model_fields.keys()
    assert formats.keys() == WeightSettings.model_fields.keys()
    job.refuses({f"lora.{key}": value for key, value in adapters.items()})
    message = job.resume({weights: formats})
    assert all(f"'{key}'" in message.partition("this run has")[2] for key in formats), message
    job.refuses({"lora": None, weights: None}, "lora on, and this run has off")


@pytest.mark.parametrize("settings", [FSDP, ZERO], ids=["fsdp2", "zero2"])
def test_both_engines_treat_a_key_alike(ranks, tmp_path, short, model_folder, settings):
    ranks(2).run(keys_of_both_engines, tmp_path, ("--model", model_folder, *short), settings)


def more_steps(folder, arguments):
    decay = {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 2, "total_num_steps": "auto"}}
    job = Job(folder, arguments, edit(ZERO, {"scheduler": decay}), steps=4)
    rates = [record["lr"] for record in metrics(job.output)]
    dist.barrier()
    assert job.run(job.settings, "--resume", "--steps", 4, "--save-every", 2) is None
    assert "total_num_steps 4, and this run has 9" in job.resume({}, steps=9)
    assert "scheduler.type WarmupDecayLR" in job.resume({"scheduler": None}, steps=9)
    assert job.resume({"scheduler.params.total_num_steps": 4}, steps=5) is None
    assert [record["lr"] for record in metrics(job.output)][:4] == rates


def test_more_steps_cannot_move_the_schedule(ranks, tmp_path, short, model_folder):
    ranks(2).run(more_steps, tmp_path, ("--model", model_folder, *short))


def keys_that_a_checkpoint_overrules():
    from dsquant.cli.train.kept_settings import require_kept
    from dsquant.deepspeed.config import config_keys

    def refuses(settings, key, value):
        with pytest.raises(DSQuantError, match=f"trained with {key}"):
            require_kept(settings, edit(settings, {key: value}), "saved")

    for name, scheduler in config_keys.schedulers().items():
        settings = {"scheduler": {"type": name}}
        for key in list(inspect.signature(scheduler).parameters)[1:]:
            refuses(settings, f"scheduler.params.{key}", 0.123)
    taken = {"enabled", "auto_cast", "immediate_grad_update", "check_grad_overflow"}
    for kind in ("fp16", "bf16"):
        settings = {kind: {"enabled": True}}
        for key, field in config_keys.SCHEMAS[kind].model_fields.items():
            if key != "enabled":  # writing a default out is no change
                require_kept(settings, edit(settings, {f"{kind}.{key}": field.default}), "saved")
            if key not in taken:
                refuses(settings, f"{kind}.{key}", another(field.default))
    int8 = {"num_bits": 8, "group_size": 32, "group_dim": 1}
    refuses({}, "weight_quantization.quantized_initialization", int8)
    refuses({}, "weight_quantization.post_init_quant", {"mlp": int8})


def test_the_scheduler_and_the_loss_scaler_are_refused_key_by_key(ranks):
    ranks(2).run(keys_that_a_checkpoint_overrules)


def step(trainer, number):
    def loss_of(micro_step):
        inputs = torch.randn(2, 101, generator=torch.Generator().manual_seed(number))
        return (trainer.model(inputs.requires_grad_()) - 1).square().mean()

    assert trainer.step(loss_of)
    return {name: weight.clone() for name, weight in trainer.trainable_weights().items()}


def plain_attributes(*objects):
    kinds = (bool, int, float, str, torch.dtype)
    items = [vars(each).items() for each in objects]
    return [{k: v for k, v in each if isinstance(v, kinds) and k[0] != "_"} for each in items]


# Of zero_optimization: those that the tests of load_checkpoint show to be refused, those that stop
# any run with a dsquant optimizer, and DeepSpeed's old names.
ZERO_LAYOUT = {"stage", "round_robin_gradients", "parameter_alignment", "sub_group_size"}
ZERO_UNSUPPORTED = {"zenflow", "reflow", "elastic_checkpoint", "legacy_stage1"}
# These need kernels that only a GPU has, a second node, or no clipping. No checkpoint holds them.
ZERO_NOT_RUN = {"zero_quantized_weights", "zero_quantized_nontrainable_weights"}
ZERO_NOT_RUN |= {"zero_quantized_gradients", "pipeline_loading_checkpoint", "compute_grad_norm"}
ZERO_NOT_RUN |= {"retain_gpu_grad_partition_until_step", "use_all_reduce_for_fetch_params"}
ZERO_VALUES = {
    "overlap_comm": False,
    "reduce_bucket_size": 5000,
    "module_granularity_threshold": 1,
    "offload_optimizer": {"device": "cpu"},
    "offload_param": {"device": "cpu"},
    "leaf_module": {"names": ["2"]},
}


def zero_keys_take_effect(folder, stage):
    from deepspeed.utils import groups

    from dsquant.cli.train.deepspeed_engine import DeepSpeedTrainer
    from dsquant.deepspeed import compat
    from dsquant.deepspeed.config import config_keys

    compat.skip_shared_memory_op()
    settings = edit(ZERO, {"zero_optimization.stage": stage})
    changes = {"gradient_clipping": 0.01, "gradient_predivide_factor": 2.0, "steps_per_print": 7}
    for key, field in config_keys.SCHEMAS["zero_optimization"].model_fields.items():
        is_old_name = (field.json_schema_extra or {}).get("deprecated")
        if not is_old_name and key not in ZERO_LAYOUT | ZERO_UNSUPPORTED | ZERO_NOT_RUN:
            value = ZERO_VALUES[key] if key in ZERO_VALUES else another(field.default)
            changes[f"zero_optimization.{field.alias or key}"] = value
    saver = DeepSpeedTrainer(Network(), settings)
    saved = step(saver, 0)
    saver.save(folder / "step")

    trainer = DeepSpeedTrainer(Network(), edit(settings, changes))
    engine = trainer.model
    parts = engine, engine.optimizer, engine.optimizer.loss_scaler, engine._config
    before = plain_attributes(*parts)
    trainer.load(folder / "step")
    # Whatever a key sets, and whichever key it is, the load has changed only these.
    progress = {"global_steps": 1, "global_samples": 4}
    progress |= {"loaded_checkpoint_dp_world_size": 2, "loaded_checkpoint_mp_world_size": 1}
    assert plain_attributes(*parts) == [before[0] | progress, *before[1:]]
    assert_identical(trainer.trainable_weights(), saved)
    # Adam's step would hardly show the clipping.
    step(trainer, 1)
    assert engine.optimizer.clip_grad == 0.01
    # DeepSpeed keeps hpZ's group, and would give it to every later engine of these ranks.
    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_other_keys_take_effect(ranks, tmp_path, stage):
    ranks(2).run(zero_keys_take_effect, tmp_path, stage)


YAML_REFUSED = {"optimizer", "precision", "warmup_steps", "lora", "weights", "use_orig_params"}
YAML_BATCH = {"micro_batch_size", "accumulation_steps", "batch_size"}  # whose product must stay
YAML_TAKEN = [
    {"gradient_clipping": 0.01, "cpu_offload": True},
    {"strategy": "hsdp", "shard_size": 1},
    {"strategy": "ddp"},
    {"strategy": "fsdp1", "optimizer.params.bits": 32},
    {"gradient_clipping": 0, "optimizer.params.gradient_release": True},
    {"optimizer.params.bits": 32, "optimizer.params.paged": True},
]


def yaml_keys_take_effect(folder):
    from dsquant.cli.train.fsdp_engine import FSDPTrainer

    def trainer_for(changes):
        model = Network()
        return FSDPTrainer(model, [model[0]], Settings(**edit(FSDP, changes)))

    saver = trainer_for({})
    step(saver, 0)
    saver.save(folder)
    unchanged = step(saver, 1)
    for changes in YAML_TAKEN:
        trainer = trainer_for(changes)
        if changes.get("strategy") == "fsdp1":  # whose state is saved as floats
            with pytest.raises(DSQuantError, match="strategy, use_orig_params"):
                trainer.load(folder)
            continue
        trainer.load(folder)
        if changes.get("strategy") == "ddp":
            trainer.trainable_weights = trainer.model.module.state_dict
        found = step(trainer, 1)
        is_close = all(found[name].allclose(unchanged[name], 0, 1e-5) for name in unchanged)
        assert is_close == ("gradient_clipping" not in changes), changes
        assert bool(memory_report(trainer.optimizer).codes) == (32 not in changes.values())


def test_the_yamls_other_keys_take_effect(ranks, tmp_path):
    taken = {key for changes in YAML_TAKEN for key in changes if "." not in key}
    assert taken | YAML_REFUSED | YAML_BATCH == Settings.model_fields.keys()
    ranks(2).run(yaml_keys_take_effect, tmp_path)
