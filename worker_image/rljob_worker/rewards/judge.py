"""The `judge` reward: a model behind an OpenAI-compatible API scores a completion, or ranks a prompt's."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from rljob_worker.core.records import Row, Sample, derive_seed
from rljob_worker.rewards.grade import Grade, Misuse
from rljob_worker.rewards.judge_case import TOP_SCORE, Case, Unreadable
from rljob_worker.rewards.service import RewardService, as_url
from rljob_worker.runtime.endpoint import Rejected, Unavailable

_RUNAWAY_SPACES = 40  # a schema allows any number, and a weak model may never leave them


class Judge(RewardService):
    route = "/chat/completions"

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[Grade]:
        """Equal completions are judged once, or the judge's noise would teach a difference between them."""
        shown = [json.dumps(s.episode.prompt + s.episode.unmarked if s.episode else s.text) for s in samples]
        distinct = list(dict.fromkeys(shown))
        if self._spec.mode == "score":
            grades = await asyncio.gather(*(self._score(row, each) for each in distinct))
            return [grades[distinct.index(each)] for each in shown]
        if len(samples) == 1:
            return [Grade()]
        # Judges favour some places. Shuffled anew at each step, that is noise and no preference.
        step = max(int(sample.versions.max(initial=0)) for sample in samples)
        distinct.sort(key=lambda each: derive_seed(step, row.id, each))
        ranks = await self._ask(row, distinct) if len(distinct) > 1 else [1]
        if isinstance(ranks, Grade):
            return [ranks] * len(samples)
        own = [ranks[distinct.index(each)] for each in shown]
        beaten = (sum(rank < other for other in own) + (own.count(rank) - 1) / 2 for rank in own)
        return [Grade(count / (len(own) - 1)) for count in beaten]

    async def _score(self, row: Row, completion: str) -> Grade:
        scores = await self._ask(row, [completion])
        return scores if isinstance(scores, Grade) else Grade(scores[0] / TOP_SCORE)

    async def _ask(self, row: Row, completions: list[str]) -> list[float] | Grade:
        """A number for each completion, or else the error."""
        case = Case(self._spec, row, list(map(json.loads, completions)))
        try:
            reply = await self._endpoint.post(self._request(row, case))
        except (Rejected, Unavailable) as failure:
            return Grade(error=str(failure), may_pass=isinstance(failure, Unavailable))
        try:
            choice = reply.value["choices"][0]
            text, cut_off = choice["message"].get("content") or "", choice.get("finish_reason") == "length"
        except (LookupError, TypeError, AttributeError):
            raise Misuse(f"{reply.told}, which is no chat completion. Check its url.") from None
        try:
            if cut_off and str(text)[-_RUNAWAY_SPACES:].isspace():
                raise Unreadable("it ran on in white space (serve it with disable_any_whitespace)")
            if cut_off:
                raise Unreadable("it was cut off (raise max_tokens in args)")
            return case.read(str(text))
        except Unreadable as problem:
            return Grade(error=f"its verdict is unreadable: {problem}. It ends {str(text)[-120:]!r}")

    def _request(self, row: Row, case: Case) -> dict[str, Any]:
        images = [{"type": "image_url", "image_url": {"url": as_url(image)}} for image in row.images]
        material = [*images, {"type": "text", "text": case.material}] if images else case.material
        schema = {"name": "verdict", "strict": True, "schema": case.schema}
        return {
            "model": self._spec.model,
            "messages": [{"role": "system", "content": case.instructions}, {"role": "user", "content": material}],
            "temperature": 0,
            "response_format": {"type": "json_schema", "json_schema": schema},
            **self._spec.args,
        }
