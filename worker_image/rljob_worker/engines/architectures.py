"""Lists what each of transformers' architectures can do, for `rljob plan`, which has no torch.

After moving transformers on, run `make generate`.
"""

import json
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from rljob_api.model_fit import ARCHITECTURES_FILE
from rljob_worker.engines.stage import can_be_cut
from rljob_worker.engines.tensor_plan import tensor_plan
from rljob_worker.modeling.loading import can_pack


def architectures(names: Collection[str] | None = None) -> dict[str, list[str]]:
    """A miniature of each is tried, so all of them take minutes."""
    language, vision = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    classifiers = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    table = {}
    for name in sorted({*language, *classifiers} & set(transformers.CONFIG_MAPPING)):
        kind = transformers.CONFIG_MAPPING[name]
        config = kind.__new__(kind)  # the plans belong to the class, and not every class's defaults make a config
        abilities = {
            "language": name in language,
            "classifier": name in classifiers,
            "m": _has_tensor_plan(_config_of_language_model(kind) if name in language else kind),
            "p": can_be_cut(config),
            "packed": can_pack(config),
        }
        table[name] = [ability for ability, has in abilities.items() if has]
    return table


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
