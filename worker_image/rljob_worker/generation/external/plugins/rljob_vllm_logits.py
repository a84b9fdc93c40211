"""Imported by vLLM, in its own environment, which is why it has a folder to itself."""

from typing import Any

from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessor  # type: ignore[import-not-found]


class LogSoftmax(LogitsProcessor):
    """Runs after temperature and before top-p and top-k, which mask other tokens and leave these values alone.

    It changes no probability. But a sampled token's processed logit is now the log-probability that training
    needs, which none of vLLM's own modes reports.
    """

    def __init__(self, *_: Any) -> None:
        """It has no state."""

    def update_state(self, batch_update: Any) -> None:
        """It treats all requests alike."""

    def is_argmax_invariant(self) -> bool:
        return True

    def apply(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)
