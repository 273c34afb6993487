"""A few steps of one of TRL's trainers: KIND MODEL OUTPUT [--resume DIR] [--deepspeed JSON]."""

import argparse
import importlib
import json

import datasets
import peft
import trl

import dsquant

parser = argparse.ArgumentParser()
for name in ("kind", "model", "output", "--resume", "--deepspeed"):
    parser.add_argument(name)
options = parser.parse_args()

prompts = [f"w{2 + row % 9} w{3 + row} " for row in range(16)]
answers = {"chosen": ["w20 w21 w22"] * 16, "rejected": ["w30 w31"] * 16}
extra, settings = {}, {}
if options.kind == "SFT":
    data = {"prompt": prompts, "completion": answers["chosen"]}
elif options.kind == "GRPO":
    data = {"prompt": prompts}
    extra = {"reward_funcs": lambda completions, **_: [len(text) for text in completions]}
    settings = {"num_generations": 2, "max_completion_length": 4}
else:
    data = {"prompt": prompts, **answers}
if options.deepspeed:
    importlib.import_module("dsquant.deepspeed.compat").skip_shared_memory_op()
else:
    extra["quantization_config"] = dsquant.DSQuantConfig("nf4")
    task = "SEQ_CLS" if options.kind == "Reward" else "CAUSAL_LM"
    extra["peft_config"] = peft.LoraConfig(r=64, target_modules="all-linear", task_type=task)

args = getattr(trl, f"{options.kind}Config")(
    options.output,
    max_steps=4,
    save_steps=2,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    bf16=False,
    use_cpu=not options.deepspeed,
    report_to="none",
    deepspeed=options.deepspeed,
    **settings,
)
trainer = getattr(trl, f"{options.kind}Trainer")(
    options.model, args=args, train_dataset=datasets.Dataset.from_dict(data), **extra
)
if not options.deepspeed:
    trainer.optimizer_cls_and_kwargs = dsquant.trainer_optimizer(args, bits=8)
trainer.train(options.resume)

models = {"policy": trainer.model, "reference": getattr(trainer, "ref_model", None)}
packed = {
    name: sum(dsquant.weights.packing_of(layer) is not None for layer in model.modules())
    for name, model in models.items()
    if model is not None
}
with open(f"{options.output}/packed.json", "w") as file:
    json.dump(packed, file)
