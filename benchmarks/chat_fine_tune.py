"""Fine-tune a model on chats with `dsquant train`, and ask it with `dsquant generate --chat`.

The chats ask what the methods of Python's built-in types do, and answer from their docstrings.
"""

import argparse
import inspect
import json
import random
import tempfile
from pathlib import Path

from dsquant import cli

TYPES = (str, bytes, list, dict, set, int, float, tuple)
# Without the head, a base model does not learn the template's token that ends an answer.
TARGETS = [*(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")), "lm_head"]
WAYS = {
    "full": ({}, 1e-4),
    "qlora": ({"lora": {"targets": TARGETS}, "weights": {"format": "int4"}}, 1e-3),
}


def chats() -> list[dict[str, str]]:
    methods = [(kind, name) for kind in TYPES for name in vars(kind) if not name.startswith("_")]
    random.Random(0).shuffle(methods)
    return [
        {"prompt": f"What does {kind.__name__}.{name} do?", "completion": text.splitlines()[0]}
        for kind, name in methods
        if (text := inspect.getdoc(getattr(kind, name)))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--chat-template", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    options, records = parser.parse_args(), chats()
    settings, lr = WAYS[options.way]
    optimizer = {"type": "DSQuantAdamW", "params": {"lr": lr}}
    settings |= {"strategy": "fsdp2", "micro_batch_size": 4, "optimizer": optimizer}
    with tempfile.TemporaryDirectory() as folder:
        data, config, run = (f"{folder}/{name}" for name in ("chats.json", "config.yaml", "run"))
        Path(data).write_text(json.dumps(records))
        Path(config).write_text(json.dumps(settings | {"gradient_clipping": 1.0}))
        job = ["--model", options.model, "--chat-template", options.chat_template, "--data", data]
        cli.main(
            ["train", *job, "--config", config, "--steps", str(options.steps), "--output", run]
        )
        for record in records[-2:]:  # these are held out
            print(record["prompt"])
            cli.main(["generate", "--model", run, "--chat", "--prompt", record["prompt"]])


if __name__ == "__main__":
    main()
