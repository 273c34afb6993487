"""An export's config, tokenizer and processor, kept as the source has them.

Saving them through transformers would write keys that its older versions ignore, such as RoPE's.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from dsquant.hf import files
from dsquant.utils.log import announce

PATTERNS = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*", "*chat_templates/*"),
    *("*processor_config.json", files.GENERATION_CONFIG),
)


def copy(source: Path, output: Path) -> None:
    found = {path for pattern in PATTERNS for path in source.glob(pattern) if path.is_file()}
    if not any(path.name.startswith(("tokenizer", "vocab")) for path in found):
        announce(f"{source} has no tokenizer, so the export has none")
    for path in found:
        (target := output / path.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def config_text(source: Path, model: Any, changes: dict[str, Any], quantization: Any) -> str:
    """`changes` also go into the configs of the model's parts."""
    fields = json.loads((source / files.CONFIG).read_text(encoding="utf-8"))
    if fields.get("model_type") != model.config.model_type:
        announce(f"only the {type(model).__name__} of {source} is exported")
        fields = json.loads(model.config.to_json_string())
    for part in filter(None, (fields, *map(fields.get, model.config.sub_configs))):
        part.pop("quantization_config", None)
        part |= changes
    fields["architectures"] = [type(model).__name__]
    return json.dumps(
        fields | ({"quantization_config": quantization} if quantization else {}), indent=2
    )
