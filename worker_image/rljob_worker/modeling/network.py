"""A transformers model with one of our heads."""

from typing import Any

from torch import Tensor, nn

from rljob_worker.modeling.adapting import adapt
from rljob_worker.modeling.head import as_one_product, language_outputs, logit_scale, outputs_from_logits
from rljob_worker.modeling.loading import can_pack
from rljob_worker.modeling.longrope import encode_rows_apart, switch_of
from rljob_worker.modeling.outputs import LOGPROBS_ONLY, Head, Outputs, Wants
from rljob_worker.modeling.packing import Pack
from rljob_worker.modeling.vision import tower_weights


class Network(nn.Module):
    """An architecture that cannot be packed runs padded, through its own attention and output layer."""

    def __init__(self, model: Any, head: Head, temperature: float = 1.0) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.temperature = temperature
        self.packs = can_pack(model.config)
        self._switches = switch_of(model.config) is not None
        (adapt if self.packs else encode_rows_apart)(model)

    def forward(self, inputs: Pack, wants: Wants = LOGPROBS_ONLY) -> Outputs:
        if self.head == "language" and not self.packs:
            logits = self.model(**self._arguments(inputs), use_cache=False).logits.flatten(0, 1)[inputs.reads]
            return outputs_from_logits(logits, inputs.targets, self.temperature, wants)
        if self.head == "score" and not hasattr(self.model, "score"):
            # An encoder, which pools in a way of its own.
            return Outputs(scores=self.model(**self._arguments(inputs)).logits.float())
        return self.read(self.hidden_states(inputs), inputs, wants)

    def hidden_states(self, inputs: Pack) -> Tensor:
        hidden: Tensor = self.model.base_model(**self._arguments(inputs), use_cache=False).last_hidden_state
        if inputs.idle_tower:
            # Every rank must have a gradient for the same weights, whether it was given an image or not.
            hidden = hidden + sum(weight.flatten()[:0].sum() for weight in tower_weights(self.model))
        return hidden

    def read(self, hidden: Tensor, inputs: Pack, wants: Wants) -> Outputs:
        """Applies the head to the last layer's hidden states."""
        states = hidden.flatten(0, 1).index_select(0, inputs.reads)
        if self.head == "language":
            factors = as_one_product(states, self.model.get_output_embeddings(), logit_scale(self.model.config))
            return language_outputs(*factors, inputs.targets, self.temperature, wants)
        return Outputs.of_head(self.head, self.model.score(states))

    def _arguments(self, inputs: Pack) -> dict[str, Any]:
        if inputs.segments is None:
            positions = {"position_ids": inputs.positions} if self._switches else {}
            return {"input_ids": inputs.tokens, "attention_mask": inputs.padding_mask, **positions}
        ours = {"segments": inputs.segments, "routing": inputs.routing}
        return {"input_ids": inputs.tokens, "position_ids": inputs.positions, **inputs.pixels, **ours}
