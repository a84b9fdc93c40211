"""One sample on a maker's server, over as many streams as it takes. It is ours to say when a sample is complete."""

import math
from typing import Any

import numpy as np

from rljob_worker.core.records import derive_seed
from rljob_worker.generation.backend import InvalidRequest
from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.external.dialect import Ask, Event, Shown
from rljob_worker.generation.limits import ModelLimits
from rljob_worker.generation.stopping import stops

_MOST_LOST_STREAMS = 5
_LEAST_SHARE = 1e-7  # of the probability, which float32 can still tell from none


class Sample:
    """Servers name the experts only as a stream ends. So where those are wanted, tokens are held back until then."""

    def __init__(self, name: str, request: Request, limits: ModelLimits, step: int, tokenizer: Any) -> None:
        self.request, self.completion = request, Completion()
        self.shown = Shown(request.prompt)
        self.interrupted = False
        self.stream_id = ""  # the server's own
        self.has_enough = False  # of this stream's tokens
        self._name, self._limits, self._step, self._tokenizer = name, limits, step, tokenizer
        self._tokens = [*request.prompt, *request.generated]
        self._experts_from = request.experts_from
        self._held = Completion()
        self._lost_streams = 0
        # A server would look for their images when the sample goes on in another stream.
        self._unwanted = {limits.placeholder, *(limits.other_media if request.images else ())}
        self._barred: dict[int, float] = {}  # those drawn for the next token, each with the log of the share it left
        self._checks_prompt = False

    @property
    def awaits_experts(self) -> bool:
        return bool(self._held.token_ids)

    def begin_stream(self) -> Ask:
        request, again = self.request, len(self._barred)
        self.has_enough, self.stream_id, self._checks_prompt = False, "", bool(request.images)
        return Ask(
            tokens=[*self.shown.prompt, *self._tokens[len(request.prompt) :]],
            count=1 if again else self._limits.room(request) - len(self.completion.token_ids),
            # With its first seed again, a resumed sample would reuse the random numbers of its first tokens.
            seed=derive_seed(request.seed, len(self._tokens), *([again] if again else [])),
            sampling=request.sampling,
            experts_from=self._experts_from,
            images=self.shown.images,
            barred=tuple(self._barred),
        )

    def take(self, event: Event) -> None:
        self.stream_id = event.stream_id
        if self._checks_prompt and event.tokens:
            self._check_prompt(event.prompt)
        for token, logprob in event.tokens:
            if not self.has_enough:
                self._add(token, logprob)
        if self._experts_from is None:
            self._release()
        elif self.awaits_experts and event.experts is not None:
            self._held.experts.frombytes(self._chosen(event.experts, len(self._tokens) - 1 - self._experts_from))
            self._experts_from = len(self._tokens) - 1
            self._release()
        elif self.awaits_experts and event.end:
            self._lose(event)

    def end_stream(self) -> None:
        if self.awaits_experts:
            raise self._no_experts("ended a stream before it named the experts")

    def _check_prompt(self, prompt: list[int] | None) -> None:
        self._checks_prompt = False
        if prompt != self._tokens:
            raise InvalidRequest(
                f"{self._name} lays this model's images out in other tokens than its processor does "
                f"({len(prompt or ())} in the prompt, against {len(self._tokens)}). "
                "Use the built-in generator, generation.backend: hf."
            )

    def _add(self, token: int, logprob: float) -> None:
        if token in self._barred:
            raise InvalidRequest("the model gives nothing but placeholders for images.")
        if token in self._unwanted:
            # Barring it from the start would raise every other token's log-probability by a share that is not told.
            self._barred[token], self.has_enough = math.log(max(-math.expm1(logprob), _LEAST_SHARE)), True
            return
        self._tokens.append(token)
        self._held.token_ids.append(token)
        self._held.logprobs.append(logprob + sum(self._barred.values()))
        self._barred.clear()
        if stops(self._tokens, len(self.request.prompt), self.request.sampling, self._tokenizer):
            self._held.finish = "stop"
        elif len(self.completion.token_ids) + len(self._held.token_ids) == self._limits.room(self.request):
            self._held.finish = "length"
        self.has_enough = self._held.finish != "interrupted"

    def _release(self) -> None:
        held, completion, self._held = self._held, self.completion, Completion()
        if held.token_ids:
            completion.token_ids += held.token_ids
            completion.logprobs += held.logprobs
            completion.versions.extend([self._step] * len(held.token_ids))
            completion.experts += held.experts
            completion.finish, self._lost_streams = held.finish, 0

    def _lose(self, event: Event) -> None:
        """A server forgets the experts of a request that it has put back for lack of room. It is sampled again."""
        self._lost_streams += 1
        if event.end != "aborted" or self._lost_streams == _MOST_LOST_STREAMS:
            raise self._no_experts("returned no experts")
        del self._tokens[-len(self._held.token_ids) :]
        self._held, self._barred = Completion(), {}

    def _chosen(self, experts: np.ndarray, positions: int) -> bytes:
        """Servers have a row for every layer, and rows for the tokens that came after we had enough."""
        stack = self._limits.stack
        routed = [number for number, layer in enumerate(stack) if layer.experts]
        first = stack[routed[0]]
        each = len(stack) * first.choices
        if experts.size % each or experts.size < positions * each:
            raise self._no_experts(f"returned {experts.size} experts for {positions} tokens of {each} each")
        chosen = experts.reshape(-1, len(stack), first.choices)[:positions, routed]
        # A layer that it does not record keeps its zeros.
        if ((chosen < 0) | (chosen >= first.experts)).any() or (np.diff(np.sort(chosen)) == 0).any():
            raise self._no_experts("returned experts that no router can have chosen")
        return chosen.astype(np.int16).tobytes()

    def _no_experts(self, problem: str) -> InvalidRequest:
        return InvalidRequest(
            f"spec.algorithm.routingReplay: {self._name} {problem}. Use the built-in generator, or remove the setting."
        )
