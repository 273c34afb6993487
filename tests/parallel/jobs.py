"""One small language-model job for each of DeepSpeed's parallelisms. This runs inside the ranks.

No width is a multiple of a block, so blocks would span parameters.
"""

import dataclasses
import os
import sys

import torch
import torch.distributed as dist
import transformers
from torch import nn

import dsquant  # noqa: F401
from tests.engines import deepspeed_jobs
from tests.support import assert_identical, deepspeed_has

VOCABULARY, WIDTH, LENGTH = 131, 40, 8
_DECODER = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 72}
_DECODER |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def batch(step, data_rank, device):
    """Each token determines the next, so there is something to learn."""
    generator = torch.Generator().manual_seed(step * 8 + data_rank)
    tokens = torch.randint(VOCABULARY, (4, LENGTH), generator=generator).to(device)
    return tokens, (tokens * 7 + 3) % VOCABULARY


def forget_topology():
    """DeepSpeed keeps its process groups in globals, for the life of the process."""
    from deepspeed.module_inject import layers
    from deepspeed.runtime.sequence_parallel import parallel_state_sp
    from deepspeed.utils import groups

    for name, value in vars(groups).items():
        if name.startswith("_EXPERT_") and isinstance(value, dict):
            value.clear()
    groups.mpu = groups.mesh_device = groups._WORLD_GROUP = None
    groups._TENSOR_MODEL_PARALLEL_GROUP = groups._MODEL_PARALLEL_GROUP = None
    groups._DATA_PARALLEL_GROUP = None
    parallel_state_sp._SEQUENCE_PARALLEL_GROUP = None
    parallel_state_sp._SEQUENCE_DATA_PARALLEL_GROUP = None
    layers.set_autotp_mode(training=False)
    if init_utils := sys.modules.get("deepspeed.runtime.tensor_parallel.init_utils"):
        init_utils._TP_MODEL_INIT_ARGS = None  # which Trainer sets
    transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping.clear()  # of Ulysses
    if dist.is_initialized():  # each gloo group has a thread that polls
        dist.barrier()
        for group in list(dist.distributed_c10d._world.pg_map)[1:]:
            dist.destroy_process_group(group)


@dataclasses.dataclass
class Job:
    """With `bits=None`, the job is DeepSpeed's alone."""

    stage: int = 1
    dtype: str = "fp32"
    bits: int | None = 8
    offload: str | None = None  # "cpu", or the folder for NVMe
    size: int = 2  # the degree of parallelism
    wide: bool = False  # some tensors are large enough to swap
    client: bool = False  # an optimizer and a scheduler of the script's own
    block: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        words = [
            f"{type(self).__name__}{self.size}",
            self.stage,
            self.dtype,
            self.bits,
            self.offload,
        ]
        words += ["client" * self.client, *self.block, *self.config]
        return "-".join(str(word) for word in words if word not in (None, ""))

    def build(self, config):
        """The arguments of `deepspeed.initialize`, other than the config, which it may change."""
        raise NotImplementedError

    def start(self):
        import deepspeed

        from dsquant.deepspeed import compat

        compat.skip_shared_memory_op()
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.init_distributed()
        forget_topology()
        config = self._config()
        torch.manual_seed(0)
        arguments = self.build(config)
        params = list(arguments["model"].parameters())[::-1]  # which moves a tied weight
        if self.client:
            groups = [{"params": [p for p in params if p.dim() > 1]}]
            groups.append({"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0})
            optimizer = torch.optim.AdamW(groups, lr=0.01)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
            arguments |= {"optimizer": optimizer, "lr_scheduler": schedule}
        return deepspeed.initialize(config=config, **arguments)[0]

    def _config(self):
        config = deepspeed_jobs.make_config(self.stage, self.dtype, bool(self.offload), name=None)
        config |= {"gradient_accumulation_steps": 1, "gradient_clipping": 0.3}
        config |= {"zero_force_ds_cpu_optimizer": False, "steps_per_print": 10**6}
        if self.dtype == "fp16":
            config["fp16"]["initial_scale_power"] = 18
        if self.offload not in (None, "cpu"):
            config["zero_optimization"]["sub_group_size"] = 2**18
            offload = {"device": "nvme", "nvme_path": str(self.offload)}
            config["zero_optimization"]["offload_optimizer"] = offload
        del config["scheduler"]
        if not self.client:
            config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
            warm_up = {"warmup_num_steps": 5, "warmup_max_lr": 0.01}
            config["scheduler"] = {"type": "WarmupLR", "params": warm_up}
        if self.bits:
            config["dsquant"] = {"optimizer": {"bits": self.bits, "min_8bit_size": 1, **self.block}}
        return config | self.config

    def data_rank(self, engine):
        return dist.get_rank(engine.data_parallel_group)

    def step(self, engine, step):
        tokens, labels = batch(step, self.data_rank(engine), engine.device)
        outputs = engine(tokens)
        loss = loss_of(getattr(outputs, "logits", outputs), labels)
        engine.backward(loss)
        engine.step()
        return loss.item()

    def train(self, engine, steps):
        return [self.step(engine, step) for step in steps]

    def label(self, engine, name, param):
        """The same on all ranks that hold a copy of the parameter, and on no others."""
        from deepspeed.utils import groups

        if not getattr(param, "allreduce", True):
            return f"{name} of experts {groups._get_expert_parallel_rank(param.group_name)}"
        if getattr(param, "tensor_model_parallel", False):
            return f"{name} of shard {engine.mpu.get_model_parallel_rank()}"
        return name

    def weights(self, engine):
        """By label: the model's copy of each parameter, and the master's."""
        import deepspeed

        found = {}
        for name, param in engine.module.named_parameters():
            master = deepspeed.utils.safe_get_full_fp32_param(param)
            with deepspeed.zero.GatheredParameters(param):
                copies = [
                    each.detach().cpu().clone() for each in (param, master) if each is not None
                ]
            found[self.label(engine, name, param)] = copies
        return found


class AutoTP(Job):
    """The embedding, the norms and the biases of the row-parallel layers are replicated."""

    def build(self, config):
        import deepspeed

        from dsquant.deepspeed import compat

        settings = transformers.LlamaConfig(**_DECODER, attention_bias=True, mlp_bias=True)
        if self.wide:
            settings.vocab_size = settings.intermediate_size = 7001
        model = transformers.LlamaForCausalLM(settings)
        config["tensor_parallel"] = {"autotp_size": self.size}
        if compat.is_before("0.19.6") and self.size > 1:  # whose engine does not shard by itself
            model = deepspeed.tp_model_init(model, self.size, torch.float32)
        return {"model": model}


class _Across(torch.autograd.Function):
    """Megatron's two operators: a sum over the ranks, of the values or of their gradients."""

    @staticmethod
    def forward(context, values, group, in_forward):
        context.group = None if in_forward else group
        values = values.clone()
        if in_forward:
            dist.all_reduce(values, group=group)
        return values

    @staticmethod
    def backward(context, gradient):
        if context.group:
            dist.all_reduce(gradient := gradient.clone(), group=context.group)
        return gradient, None, None


class Block(nn.Module):
    """Given a group, it is sharded over it, unevenly."""

    def __init__(self, group=None):
        super().__init__()
        self.group, rank = group, dist.get_rank(group) if group else 0
        self.norm = nn.LayerNorm(WIDTH)
        with torch.random.fork_rng([], enabled=bool(group)):
            self.up = nn.Linear(WIDTH, 53 + 6 * rank)
            self.down = nn.Linear(53 + 6 * rank, WIDTH, bias=False)
        self.bias = nn.Parameter(torch.randn(WIDTH) / 10)
        for param in (*self.up.parameters(), self.down.weight) if group else ():
            param.tensor_model_parallel = True

    def _across(self, values, in_forward):
        return _Across.apply(values, self.group, in_forward) if self.group else values

    def forward(self, inputs):
        hidden = self.up(self._across(self.norm(inputs), False)).tanh()
        return inputs + self._across(self.down(hidden), True) + self.bias


def grid(pipe, model):
    from deepspeed.runtime.pipe import topology

    data = dist.get_world_size() // (pipe * model)
    return topology.PipelineParallelGrid(topology.PipeModelDataParallelTopology(pipe, model, data))


class Megatron(Job):
    def build(self, config):
        mpu = grid(1, self.size)
        layers = nn.Embedding(VOCABULARY, WIDTH), Block(mpu.get_slice_parallel_group())
        return {"model": nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY)), "mpu": mpu}


class _Embedding(nn.Module):
    """Only `weight` is tied: the last stage has `shift` too, and never uses it."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(WIDTH))
        self.weight = nn.Parameter(torch.randn(VOCABULARY, WIDTH) / 10)

    def forward(self, tokens):
        return nn.functional.embedding(tokens, self.weight) + self.shift


def _head(embedding, hidden):
    return nn.functional.linear(hidden + 0 * embedding.shift, embedding.weight)


class Pipeline(Job):
    """The first and the last stage share the embedding, at different offsets in their groups."""

    def layers(self, group=None):
        from deepspeed.pipe import LayerSpec, TiedLayerSpec

        first = TiedLayerSpec("embedding", _Embedding)
        last = TiedLayerSpec("embedding", _Embedding, forward_fn=_head)
        blocks = [LayerSpec(Block, group) for _ in range(5)]
        return [first, *blocks, LayerSpec(nn.LayerNorm, WIDTH), last]

    def module(self, **options):
        import deepspeed

        return deepspeed.PipelineModule(self.layers(), self.size, **options)

    def build(self, config):
        config["gradient_accumulation_steps"] = 2 * self.size
        config["pipeline"] = {"pipe_partitioned": False, "grad_partitioned": False}
        options = {"loss_fn": loss_of, "partition_method": "uniform", "seed_layers": True}
        return {"model": self.module(**options)}

    def step(self, engine, step):
        count, rank = engine.micro_batches, self.data_rank(engine)
        batches = (batch(step * count + n, rank, engine.device) for n in range(count))
        return engine.train_batch(batches).item()

    def label(self, engine, name, param):
        if name.endswith("shift"):
            return f"{name} of stage {engine.stage_id}"
        return super().label(engine, name, param)


class EmbeddingAlone(Pipeline):
    """The first stage has nothing else, so it has fewer flat tensors than the second."""

    def layers(self, group=None):
        first, *others = super().layers(group)
        return [first, *[torch.clone] * 3, *others[3:]]


class DualPipeV(Pipeline):
    def module(self, **options):
        from deepspeed.runtime.pipe.dualpipev import DualPipeVModule

        return DualPipeVModule(self.layers(), self.size, **options)


class PipelineOfShards(Pipeline):
    """Two stages of two tensor-parallel ranks."""

    def module(self, **options):
        import deepspeed

        mpu = grid(2, 2)
        layers = self.layers(mpu.get_slice_parallel_group())
        return deepspeed.PipelineModule(layers, topology=mpu.topology(), **options)


class _Experts(nn.Module):
    def __init__(self, size):
        from deepspeed.moe.layer import MoE

        super().__init__()
        options = {"num_experts": 4, "ep_size": size, "drop_tokens": False, "use_rts": False}
        self.moe = MoE(WIDTH, Block(), **options)

    def forward(self, inputs):
        return self.moe(inputs)[0]


class MoELayers(Job):
    def build(self, config):
        layers = nn.Embedding(VOCABULARY, WIDTH), _Experts(self.size), nn.Linear(WIDTH, VOCABULARY)
        return {"model": nn.Sequential(*layers)}


class AutoEP(Job):
    def build(self, config):
        settings = transformers.MixtralConfig(**_DECODER, num_local_experts=4)
        if self.wide:
            settings.intermediate_size = 3500
        config["expert_parallel"] = {"enabled": True, "autoep_size": self.size}
        config["expert_parallel"] |= {"preset_model": "mixtral", "use_grouped_mm": False}
        model = transformers.MixtralForCausalLM(settings)
        for module in () if deepspeed_has("0.20.3") else (model, model.model):
            module._can_record_outputs = {}  # on which 0.19 fails with transformers 5.27
        return {"model": model}


class AutoEPWithAutoTP(AutoEP):
    def build(self, config):
        specs = [{"patterns": [r".*\.[qkv]_proj\.weight$"], "partition_type": "column"}]
        specs.append({"patterns": [r".*\.o_proj\.weight$"], "partition_type": "row"})
        rules = {"use_default_specs": False, "layer_specs": specs}
        config["tensor_parallel"] = {"autotp_size": 2, "partition_config": rules}
        return super().build(config)


class Ulysses(Job):
    """Each rank gets a piece of every sequence."""

    def build(self, config):
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER, use_cache=False))
        mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", self.size, 4)
        config["sequence_parallel_size"] = self.size
        return {"model": model, "mpu": mpu}

    def step(self, engine, step):
        data_rank, piece = divmod(int(os.environ["RANK"]), self.size)
        positions = torch.arange(LENGTH, device=engine.device).expand(4, -1)
        tokens, labels, positions = (
            each.chunk(self.size, 1)[piece].contiguous()
            for each in (*batch(step, data_rank, engine.device), positions)
        )
        loss = loss_of(engine(tokens, position_ids=positions).logits, labels)
        engine.backward(loss)
        engine.step()
        return loss.item()


def trained(job, steps):
    """The losses, and the weights after them."""
    engine = job.start()
    return job.train(engine, range(steps)), job.weights(engine)


def trained_and_resumed(job, steps, folder):
    """As `trained`; and the last three losses and the weights of a run that resumed before them."""
    engine = job.start()
    losses = job.train(engine, range(steps - 3))
    engine.save_checkpoint(folder)
    losses += job.train(engine, range(steps - 3, steps))
    whole = losses, job.weights(engine)
    engine = job.start()
    engine.load_checkpoint(folder)
    return whole, (job.train(engine, range(steps - 3, steps)), job.weights(engine))


def assert_resumed_exactly(runs):
    """Takes each rank's result of `trained_and_resumed`, and returns those of the whole run."""
    for (losses, weights), resumed in runs:
        assert_identical(resumed, (losses[-3:], weights))
    return [whole for whole, _ in runs]


def drifted(weights_by_rank):
    """The labels of the parameters whose copies differ, and how many have copies."""
    copies = {}
    for weights in weights_by_rank:
        for label, tensors in weights.items():
            copies.setdefault(label, []).append(torch.stack([each.float() for each in tensors]))
    shared = {label: found for label, found in copies.items() if len(found) > 1}
    differ = [name for name, (a, *rest) in shared.items() if not all(map(a.equal, rest))]
    return differ, len(shared)
