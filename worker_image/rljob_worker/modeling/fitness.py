"""Finds out whether an architecture can be packed, by running a miniature of it both ways."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from rljob_worker.modeling.adapting import adapt, expert_blocks_in, layers_of, our_attention
from rljob_worker.modeling.attention import Form, Mixer, Segments
from rljob_worker.modeling.head import logit_scale
from rljob_worker.modeling.leaves import require_same
from rljob_worker.modeling.miniature import VOCABULARY, miniature
from rljob_worker.modeling.routing import Routing
from rljob_worker.modeling.row import Input, Row, lay_out
from rljob_worker.modeling.states import States
from rljob_worker.modeling.vision import Sight

log = logging.getLogger(__name__)

_MOST_WEIGHTS = 100_000_000  # in a miniature, past which it has not been made small
_known: dict[str, "Fitness"] = {}


@dataclass(frozen=True)
class Fitness:
    problem: str | None = None  # why it cannot be packed
    routes: bool = False  # whether it has experts, whose choice can be dictated and evened out


def fitness_of(config: Any) -> Fitness:
    if (key := config.to_json_string(use_diff=False)) not in _known:
        try:
            _known[key] = _examine(config)
        except Exception as error:
            _known[key] = Fitness(next(iter(str(error).strip().splitlines()), type(error).__name__)[:200])
            log.info("A %s model cannot be packed: %s", config.model_type, _known[key].problem)
    return _known[key]


def has_only_vision_class(config: Any) -> bool:
    """Whether transformers builds it only with its tower."""
    kind = type(config)
    return (
        kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )


def _examine(config: Any) -> Fitness:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if not type(config).__module__.startswith("transformers."):
        return Fitness("it has code of its own")
    if config.is_encoder_decoder:
        return Fitness("it has an encoder")
    if "dynamic" in str(rope):
        return Fitness("its positions scale with the longest sequence beside them")
    with trial():
        twins = Twins(config, has_only_vision_class(config))
        first, second = torch.randint(VOCABULARY - 1, (2, 13), generator=torch.Generator().manual_seed(0))
        sequences = [Input(tokens) for tokens in (first, torch.cat([first[:3], second[:8]]), second[4:])]
        twins.compare(sequences, [{}] * len(sequences))
        return Fitness(routes=_routes(twins, lay_out(sequences)))


@contextmanager
def trial() -> Iterator[None]:
    """It leaves no trace in the log or in the random generator."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def representative(config: Any, kind: Any) -> Any:
    """The config of a miniature that has every class of module that the model has."""
    small, deep = miniature(config), miniature(config, all_layers=True)
    with torch.device("meta"):
        model = kind.from_config(deepcopy(small))
        if small.get_text_config().num_hidden_layers < deep.get_text_config().num_hidden_layers:
            whole = kind.from_config(deepcopy(deep))
            if set(map(type, whole.modules())) != set(map(type, model.modules())):
                small, model = deep, whole
        if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            classifier = transformers.AutoModelForSequenceClassification.from_config(deepcopy(small))
            if not hasattr(classifier, "score"):
                raise ValueError("its classifier pools in a way of its own")
    if model.num_parameters() > _MOST_WEIGHTS:
        raise ValueError("no miniature of it can be made")
    return small


class Twins:
    """Two miniatures with the same random weights: transformers' own, and one that takes packs."""

    @no_init_weights()
    def __init__(self, config: Any, with_tower: bool) -> None:
        kind = transformers.AutoModelForImageTextToText if with_tower else transformers.AutoModelForCausalLM
        small = representative(config, kind)
        self.own = kind.from_config(deepcopy(small), dtype=torch.float32, attn_implementation="eager").eval()
        self.ours = kind.from_config(small, dtype=torch.float32, **our_attention(config)).eval()
        for weight in self.own.parameters():  # large enough that nothing is nearly linear, and no bias is 0
            bound = 2 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 1
            weight.uniform_(-bound, bound)
        self.own.get_output_embeddings().weight.mul_(4)
        self.ours.load_state_dict(self.own.state_dict(), assign=True)
        adapt(self.ours)

    def compare(self, sequences: Sequence[Input], keywords: list[dict[str, Any]], sight: Sight | None = None) -> None:
        """Raises unless the logits are the same. `keywords` are what else the model's own forward needs for each."""
        row = lay_out(sequences, sight)
        logits = self.ours.get_output_embeddings()(self.hidden(row)) * logit_scale(self.ours.config)
        for sequence, path, more in zip(sequences, row.paths, keywords, strict=True):
            require_same(logits[path], self.own(sequence.tokens[None], use_cache=False, **more).logits[0])

    def hidden(self, row: Row, routing: Routing | None = None) -> Tensor:
        inputs = {"input_ids": row.tokens, "position_ids": row.positions, **row.pixels}
        segments = _Cacheable(row.segments, States(self.ours.config))
        outputs = self.ours.base_model(**inputs, segments=segments, routing=routing, use_cache=False)
        hidden: Tensor = outputs.last_hidden_state[0]
        return hidden


@dataclass
class _Cacheable:
    """It also checks what the generator counts on: a cache for each layer's number, and states that can be kept."""

    segments: Segments
    states: States
    attended: set[int] = field(default_factory=set)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, form: Form) -> Tensor:
        if layer in self.attended:
            raise ValueError("a layer attends twice")
        self.attended.add(layer)
        return self.segments.attend(layer, query, key, value, form)

    def recur(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        seat, some = torch.tensor([1]), hidden[:7]
        self.states.grow(2)
        steps = [self.states.start(layer, mixer, some[:-2], seat)]
        steps += [self.states.advance(layer, mixer, token, seat) for token in some[-2:].split(1)]
        require_same(torch.cat(steps), mixer(some[None], None)[0])
        return self.segments.recur(layer, mixer, hidden)


def _routes(twins: Twins, row: Row) -> bool:
    blocks, tokens = expert_blocks_in(layers_of(twins.ours)[1]), row.tokens.numel()
    if not blocks:
        return False

    def run(dictated: Tensor | None) -> tuple[Tensor, Tensor, int]:
        chosen: dict[int, Tensor] = {}
        routing = Routing(tokens, dictated, (torch.arange(tokens), torch.zeros(tokens, dtype=torch.long), 1), chosen)
        return twins.hidden(row, routing), torch.cat(list(chosen.values()), 1), len(routing.imbalances)

    try:
        hidden, own, balanced = run(None)
        others = (own + 1) % blocks[0].experts.num_experts
        return balanced == len(blocks) and torch.equal(run(own)[0], hidden) and torch.equal(run(others)[1], others)
    except (RuntimeError, IndexError):  # its router or its experts take other arguments
        return False
