"""An ordinary Trainer script, which never imports dsquant. It takes TrainingArguments' flags.

deepspeed --module dsquant.run examples/with_trainer.py --deepspeed examples/zero2_offload.json
accelerate launch --config_file examples/fsdp2.yaml -m dsquant.run --bits 8 examples/with_trainer.py
"""

import torch
import transformers


def main(argv: list[str] | None = None) -> transformers.Trainer:
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parser.add_argument("--lora", action="store_true", help="train adapters, with peft")
    parser.set_defaults(
        output_dir="runs/trainer", max_steps=20, learning_rate=3e-3, weight_decay=0.1
    )
    parser.set_defaults(logging_steps=5, save_steps=10)
    args, options = parser.parse_args_into_dataclasses(argv)

    transformers.set_seed(args.seed)
    sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_hidden_layers=2)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(vocab_size=256, **sizes)
    )
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=64, task_type="CAUSAL_LM"))
    counting = [(start + torch.arange(16)) % 256 for start in range(256)]
    data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]

    trainer = transformers.Trainer(model, args, train_dataset=data)
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
