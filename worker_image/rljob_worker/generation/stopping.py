"""When a completion ends. Every backend goes by this, so that they agree."""

from typing import Any

from rljob_worker.generation.base import Sampling


def stops(tokens: list[int], prompt_length: int, sampling: Sampling, tokenizer: Any) -> bool:
    """Whether the last token is a stop token or completes a stop string. The prompt is no part of such a string."""
    if tokens[-1] in sampling.stop_token_ids:
        return True
    if not sampling.stop:
        return False
    # A token has at least one byte, so a string that the last token completes lies within this many.
    start = max(prompt_length, len(tokens) - max(len(stop.encode()) for stop in sampling.stop) - 1)
    tail = tokenizer.decode(tokens[start:])
    return any(stop in tail for stop in sampling.stop)
