"""Lists what each of transformers' architectures can do, for `rljob plan`, which has no torch.

After moving transformers on, run `make generate`.
"""

import json
from types import SimpleNamespace
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from rljob_api.model_fit import ARCHITECTURES_FILE
from rljob_worker.engines.stage import can_be_cut
from rljob_worker.engines.tensor_plan import tensor_plan
from rljob_worker.modeling.fitness import fitness_of, trial
from rljob_worker.modeling.loading import can_pack

_LANGUAGE = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_CLASSIFIERS = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
_VISION = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def architectures() -> dict[str, list[str]]:
    """A miniature of each is tried, which takes minutes."""
    names = sorted({*_LANGUAGE, *_CLASSIFIERS, *_VISION} & set(transformers.CONFIG_MAPPING))
    return {name: abilities for name in names if (abilities := abilities_of(name))}


def abilities_of(name: str) -> list[str]:
    kind = transformers.CONFIG_MAPPING[name]
    try:
        with trial():
            config = kind()
    except Exception:  # not every class's defaults make a config
        config = None
    packed = config is not None and can_pack(config)
    abilities = {
        "language": name in _LANGUAGE or (name in _VISION and packed),
        "classifier": name in _CLASSIFIERS,
        "m": _has_tensor_plan(_config_of_language_model(kind) if name in _LANGUAGE else kind),
        "p": config is not None and can_be_cut(config),
        "packed": packed,
        "routing": packed and fitness_of(config).routes,
        "images": packed and name in _VISION and hasattr(config, "vision_config") and hasattr(config, "image_token_id"),
    }
    is_usable = abilities["language"] or abilities["classifier"]
    return [ability for ability, has in abilities.items() if has and is_usable]


def _config_of_language_model(kind: Any) -> Any:
    """Of a model with a vision tower, transformers builds either the whole or the text part."""
    if "text_config" not in kind.sub_configs:
        return kind
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind].config_class


def _has_tensor_plan(config: Any) -> bool:
    modules = [(f"model.{pattern}", None) for pattern in getattr(config, "base_model_tp_plan", None) or ()]
    return bool(tensor_plan(SimpleNamespace(config=config, base_model_prefix="model", named_modules=lambda: modules)))


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(abilities)}" for name, abilities in architectures().items()]
    ARCHITECTURES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
