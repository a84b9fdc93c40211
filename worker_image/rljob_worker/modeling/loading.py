"""Opens a model's folder with transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from rljob_api.errors import UserError
from rljob_worker.modeling.adapting import our_attention
from rljob_worker.modeling.fitness import fitness_of
from rljob_worker.modeling.outputs import Head

transformers.logging.disable_progress_bar()


def load_config(folder: Path, trust_remote_code: bool = False) -> Any:
    with explained(folder, "config"):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    with explained(folder, "tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def model_class(head: Head, sees_images: bool = False) -> Any:
    if sees_images:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM if head == "language" else transformers.AutoModelForSequenceClassification


def is_classifier(config: Any) -> bool:
    return any(name.endswith("Classification") for name in config.architectures or ())


def with_head(config: Any, head: Head) -> Any:
    """A model that is not a classifier yet gets one output."""
    if head != "language" and not is_classifier(config):
        config.num_labels = 1
    return config


def can_pack(config: Any) -> bool:
    return fitness_of(config).problem is None


def attention_argument(config: Any) -> dict[str, Any]:
    return our_attention(config) if can_pack(config) else {}


def context_length(config: Any) -> int | None:
    length: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length


def compute_dtype(dtype: str | None, device: torch.device) -> torch.dtype:
    chosen: torch.dtype = getattr(torch, dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    return chosen


def named_weights(model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """What a model saves, with a tied tensor only under its first name."""
    seen: set[int] = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor.detach()


@contextmanager
def explained(folder: Path, part: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None):
            raise  # the system's own errors may pass with a retry
        remote = "trust_remote_code" in str(error)
        cause = "it needs code of its own. Set trustRemoteCode: true if you trust it." if remote else str(error)
        raise UserError(f"cannot load the {part} of the model in {folder}: {cause}", "InvalidModel") from None
