"""A transformers model with one of our heads."""

from typing import Any

from torch import Tensor, nn

from rljob_worker.modeling.head import language_outputs, outputs_from_logits
from rljob_worker.modeling.loading import can_pack
from rljob_worker.modeling.longrope import encode_rows_apart, switch_of
from rljob_worker.modeling.outputs import LOGPROBS_ONLY, Head, Outputs, Wants
from rljob_worker.modeling.packing import Pack


class Network(nn.Module):
    """An architecture that cannot be packed runs padded, through its own attention and output layer."""

    def __init__(self, model: Any, head: Head, temperature: float = 1.0) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.temperature = temperature
        self.packs = can_pack(model.config)
        self._switches = switch_of(model.config) is not None
        encode_rows_apart(model)

    def forward(self, inputs: Pack, wants: Wants = LOGPROBS_ONLY) -> Outputs:
        if self.head == "language" and not self.packs:
            logits = self.model(**self._arguments(inputs), use_cache=False).logits.flatten(0, 1)[inputs.reads]
            return outputs_from_logits(logits, inputs.targets, self.temperature, wants)
        if self.head == "score" and not hasattr(self.model, "score"):
            # An encoder, which pools in a way of its own.
            return Outputs(scores=self.model(**self._arguments(inputs)).logits.float())
        return self.read(self.hidden_states(inputs), inputs, wants)

    def hidden_states(self, inputs: Pack) -> Tensor:
        return self.model.base_model(**self._arguments(inputs), use_cache=False).last_hidden_state

    def read(self, hidden: Tensor, inputs: Pack, wants: Wants) -> Outputs:
        """Applies the head to the last layer's hidden states."""
        states = hidden.flatten(0, 1).index_select(0, inputs.reads)
        if self.head == "language":
            weight = self.model.get_output_embeddings().weight
            return language_outputs(states, weight, inputs.targets, self.temperature, wants)
        return Outputs.of_head(self.head, self.model.score(states))

    def _arguments(self, inputs: Pack) -> dict[str, Any]:
        if inputs.segments is None:
            positions = {"position_ids": inputs.positions} if self._switches else {}
            return {"input_ids": inputs.tokens, "attention_mask": inputs.padding_mask, **positions}
        return {"input_ids": inputs.tokens, "position_ids": inputs.positions, "segments": inputs.segments}
