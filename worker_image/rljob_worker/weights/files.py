"""Which files of a model's folder are the model. The folder may be a user's own, with other things in it. No torch."""

import json
from collections.abc import Callable, Collection

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"  # in its place, in a folder that holds only adapters
GENERATION_CONFIG = "generation_config.json"
CODE_FILES = "*.py"
PROCESSOR_FILES = "*processor_config.json"
SEES_IMAGES = "sees-images"  # an empty file in a version of the weights that has a vision tower for the job to use
TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "*.model", "*.tiktoken"),
)


def weight_files(names: Collection[str], read: Callable[[str], bytes | None]) -> list[str]:
    """Among a folder's `names`, those that `from_pretrained` would load."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if name in names:
            return [name]
        if (index := f"{name}.index.json") in names:
            return sorted(set(json.loads(read(index) or b"")["weight_map"].values()))
    return []
