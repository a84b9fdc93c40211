"""The teacher of distillation. It is given the actor's token ids, so it must read them as the actor does."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rljob_api.errors import UserError
from rljob_api.spec import RLJobSpec
from rljob_api.spec.models import TeacherSpec
from rljob_api.vocabulary import embeddings_of
from rljob_worker.core.batch import Batch
from rljob_worker.core.share import Share
from rljob_worker.modeling.loading import context_length, load_config, load_tokenizer
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.runtime.endpoint import Endpoint, Rejected, Unavailable
from rljob_worker.runtime.outages import Misconfigured
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter

_FIELD = "spec.models.teacher"
_SAME_FAMILY = "Use a teacher with the actor's tokenizer, such as a larger model of its family."
_PROBED_TOKENS = 48


def check_teacher(spec: RLJobSpec, sources: ModelSources, tokenizer: Any, ranks: Ranks, reporter: Reporter) -> None:
    """A collective, before any weights load. `tokenizer` is the actor's."""
    if (teacher := spec.models.teacher) is None:
        return
    if teacher.url:
        if ranks.is_first:
            ServedTeacher(teacher, ranks, reporter).check(tokenizer)
        return
    folder, actor = sources.fetch(teacher, _FIELD, weights=False), spec.models.actor
    theirs = load_tokenizer(folder, teacher.trust_remote_code).get_vocab()
    for token, index in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
        if theirs.get(token) != index:
            problem = f"is {theirs[token]} to it" if token in theirs else "is unknown to it"
            raise _refusal(f"the actor's token {index}, `{token}`, {problem}. {_SAME_FAMILY}")
    config = load_config(folder, teacher.trust_remote_code)
    actors = load_config(sources.fetch(actor, "spec.models.actor", weights=False), actor.trust_remote_code)
    read, sampled = embeddings_of(config.to_dict()), embeddings_of(actors.to_dict())
    if read and sampled and read < sampled:
        raise _refusal(f"it has embeddings for {read} tokens, and the actor can sample {sampled}. {_SAME_FAMILY}")
    bounded = spec.data.max_tokens and spec.data.max_tokens + spec.sampling.max_new_tokens
    longest = min(filter(None, (context_length(actors), spec.agent.max_tokens if spec.agent else bounded)), default=0)
    if (context := context_length(config)) and context < longest:
        fix = f"agent.maxTokens to {context}" if spec.agent else f"data.maxTokens to {context} less maxNewTokens"
        raise _refusal(f"its context has {context} tokens, and a sample may have {longest}. Set {fix}.")


class ServedTeacher:
    """Behind the completions route of vLLM or SGLang, which echoes a prompt with its log-probabilities."""

    def __init__(self, spec: TeacherSpec, ranks: Ranks, reporter: Reporter) -> None:
        self._spec, self._ranks, self._reporter = spec, ranks, reporter

    def check(self, tokenizer: Any) -> None:
        """The server decodes words from all over the vocabulary, which shows what it takes their ids for."""
        words = [index for index in sorted(tokenizer.get_vocab().values()) if _is_word(tokenizer.decode([index]))]
        ids = words[:: -math.ceil(len(words) / _PROBED_TOKENS)]
        ((_, text),) = self._echo([ids])
        ours, theirs = ("".join(each.split()) for each in (tokenizer.decode(ids), text))
        if not theirs.startswith(ours):
            raise _refusal(f"it reads the actor's tokens for {ours[:40]!r} as {theirs[:40]!r}. {_SAME_FAMILY}")

    def logprobs(self, batch: Batch) -> Tensor:
        """A collective. Each rank asks about its own sequences. Where all have all, they must get the same numbers."""
        if isinstance(batch, Share):
            return self._logprobs(batch, batch.lengths[batch.holders == self._ranks.rank])
        return self._ranks.broadcast(self._logprobs(batch, batch.lengths) if self._ranks.is_first else torch.empty(0))

    def _logprobs(self, batch: Batch, lengths: Tensor) -> Tensor:
        sequences = [each.tolist() for each in batch.tokens.split(lengths.tolist())] if len(lengths) else []
        numbers = [number for logprobs, _ in self._echo(sequences) for number in logprobs]
        return torch.tensor(numbers, dtype=torch.float32)[batch.loss_mask]

    def _echo(self, sequences: Sequence[list[int]]) -> list[tuple[list[float], str]]:
        async def ask_all() -> list[tuple[list[float], str]]:
            at_once = max(self._spec.concurrency // self._ranks.size, 1)
            endpoint = Endpoint(self._spec, "/completions", self._spec.timeout_seconds, at_once)
            return await asyncio.gather(*(self._ask(endpoint, ids) for ids in sequences))

        self._reporter.progress("asking the teacher")
        try:
            return asyncio.run(ask_all())
        except Misconfigured as problem:
            raise _refusal(str(problem)) from None
        except Rejected as problem:
            raise _refusal(f"{problem}. It needs the actor's tokenizer, and room for a sample and one token.") from None
        except Unavailable as problem:  # it may be back by the time that the job has restarted
            raise ConnectionError(f"{_FIELD}: {problem}") from None

    async def _ask(self, endpoint: Endpoint, ids: list[int]) -> tuple[list[float], str]:
        # SGLang echoes no log-probabilities with `logprobs: 0`. The one new token is dropped.
        settings = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 1}
        reply = await endpoint.post({"model": self._spec.model, "prompt": ids, **settings})
        self._reporter.progress()
        try:
            choice, counted = reply.value["choices"][0], reply.value["usage"]["prompt_tokens"]
            numbers = [0.0, *map(float, choice["logprobs"]["token_logprobs"][1 : len(ids)])]
            if counted == len(numbers) == len(ids) and all(map(math.isfinite, numbers)):
                return numbers, str(choice["text"])
        except (LookupError, TypeError, ValueError):
            pass
        raise _refusal(f"{reply.told}, with no log-probability for each token it was sent. Serve it by vLLM or SGLang.")


def _is_word(text: str) -> bool:
    return text.isascii() and text.strip().isalnum()


def _refusal(problem: str) -> UserError:
    return UserError(f"{_FIELD}: {problem}", "InvalidTeacher")
