"""The `model` reward: a sequence classifier, fed through its own tokenizer."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import Tensor

from rljob_api.errors import UserError, suggest
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.dealing import Arrays
from rljob_worker.core.records import Group, Row
from rljob_worker.data.encoding import FORMAT_KEY, Encoder
from rljob_worker.data.problems import BadRow
from rljob_worker.modeling.loading import context_length, load_config, load_tokenizer


class RewardModels(Protocol):
    def folder_of(self, reward: str) -> Path: ...

    def score(self, reward: str, groups: Sequence[Sequence[Arrays]]) -> Tensor: ...


def score_with_models(groups: Sequence[Group], specs: Sequence[RewardSpec], models: RewardModels) -> list[Group]:
    """The groups with their `model` rewards added. A collective, to which only the first rank brings groups."""
    scored = list(groups)
    for index, spec in enumerate(specs):
        if spec.type == "model":
            field = f"spec.rewards[{index}]"
            reader = _reader(models.folder_of(spec.key), spec.label, spec.trust_remote_code, field)
            own = {place: group for place, group in enumerate(scored) if group.example.row.takes(spec.key)}
            sequences = [[reader.tokens(g.example.row, s.text) for s in g.samples] for g in own.values()]
            rewards = iter(reader.rewards(models.score(spec.key, sequences)))
            for place, group in own.items():
                samples = tuple(replace(s, rewards=s.rewards | {spec.key: next(rewards)}) for s in group.samples)
                scored[place] = replace(group, samples=samples)
    return scored


class _Reader:
    """What goes into one reward model, and what its outputs mean."""

    def __init__(self, folder: Path, label: str | None, trust_remote_code: bool, field: str) -> None:
        config, tokenizer = load_config(folder, trust_remote_code), load_tokenizer(folder, trust_remote_code)
        self._field, self._encoder = field, Encoder(tokenizer)
        self._limit = context_length(config) or tokenizer.model_max_length
        if self._encoder.reads_whole_text:
            self._limit = min(self._limit, tokenizer.model_max_length)  # RoBERTa's config counts two unusable places
        # A model that transformers trained was scored at its last token that is not padding, and EOS may pad.
        self._unscored = None if FORMAT_KEY in tokenizer.init_kwargs else getattr(config, "pad_token_id", None)
        self._label = self._find_label(label, {name: int(index) for index, name in config.id2label.items()})

    def tokens(self, row: Row, completion: str) -> Arrays:
        try:
            tokens = self._encoder.completed(row, completion)
        except BadRow as problem:
            raise UserError(f"{self._field} cannot read {row.where}: {problem}", "InvalidReward") from None
        if len(tokens.ids) > self._limit:
            (tokens,) = self._encoder.shorten([tokens], self._limit)
        end = len(tokens.ids)
        while end > 1 and tokens.ids[end - 1] == self._unscored:
            end -= 1
        return {"tokens": np.array(tokens.ids[:end], np.int32), "loss_mask": np.array(tokens.loss_mask[:end], np.bool_)}

    def rewards(self, scores: Tensor) -> list[float]:
        if not len(scores):
            return []
        rewards = (scores[:, 0] if self._label is None else scores.float().softmax(-1)[:, self._label]).tolist()
        if not all(map(math.isfinite, rewards)):
            raise UserError(f"{self._field}: gave a score that is not finite. Try `dtype: float32`.", "RewardFailed")
        return rewards

    def _find_label(self, label: str | None, labels: dict[str, int]) -> int | None:
        if len(labels) == 1 and label is None:
            return None
        if len(labels) == 1:
            problem = "the model has one output, which is the reward. Remove it."
        elif label is None:
            problem = f"is required, since the model has several classes. Use one of: {', '.join(labels)}."
        elif label not in labels:
            problem = f"the model has no class `{label}`. {suggest(label, labels)}"
        else:
            return labels[label]
        raise UserError(f"{self._field}.label: {problem}", "InvalidReward")


_reader = functools.cache(_Reader)
