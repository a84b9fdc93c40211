"""How the tensors in a model's files relate to those in memory, where transformers renames, fuses and splits them."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


@dataclass(eq=False)
class Conversion:
    """Some of the files' keys, and the tensors in memory that are made of them, as a layer's experts are fused."""

    converter: Any
    names: list[str]
    keys: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by the converter's pattern

    def load(self, read: Callable[[str], Tensor], model: Any) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys:
                converter.add_tensor(self.names[0], key, pattern, partial(read, key))
        return _convert(converter, self.names[0], model)

    def revert(self, tensors: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        """The opposite of `load`. Renamings cannot always be undone, so the results get their keys by their order."""
        reverse = self.converter.reverse_transform()
        for name in self.names:
            target, pattern = reverse.rename_source_key(name)
            reverse.add_tensor(target, name, pattern, tensors[name])
        made, by_pattern = _convert(reverse, target, model), defaultdict(list)
        for name in sorted(made, key=dot_natural_key):
            by_pattern[self.converter.rename_source_key(name)[1]].append(made[name])
        return dict(pair for pattern, keys in self.keys.items() for pair in zip(keys, by_pattern[pattern], strict=True))


class Names:
    """A *key* is a tensor's name in the files. A *name* is its name in memory, and a tied tensor's first."""

    def __init__(self, keys: Iterable[str], model: Any, aliases: dict[str, str]) -> None:
        self.plain: dict[str, list[str]] = {}  # several keys where the files hold a tied tensor more than once
        self.converted: dict[str, Conversion] = {}
        self.unused: list[str] = []
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, aliases)
            if name not in aliases and key in aliases:
                name, pattern = key, None
            if name not in aliases:
                self.unused.append(key)
            elif pattern is None:
                own = self.plain.setdefault(aliases[name], [])
                own.insert(0 if aliases[name] == name else len(own), key)
            else:
                if name not in self.converted:
                    converter = next(each for each in converters if pattern in each.source_patterns)
                    names = [name.replace(converter.target_patterns[0], each) for each in converter.target_patterns]
                    self.converted |= dict.fromkeys(names, Conversion(converter, names))
                self.converted[name].keys[pattern].append(key)


def aliases_of(model: Any) -> dict[str, str]:
    """For each of a model's names, the first name of that tensor."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in model.state_dict(keep_vars=True).items()}


def _convert(converter: Any, name: str, model: Any) -> dict[str, Tensor]:
    made = converter.convert(name, model=model, config=model.config)
    return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}
