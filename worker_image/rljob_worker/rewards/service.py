"""The `http` reward: posts a prompt's completions to a service."""

import base64
from collections.abc import Sequence

from rljob_api.spec.endpoint import CONCURRENT_REQUESTS
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.pictures import header_of
from rljob_worker.core.records import Image, Row, Sample
from rljob_worker.data.values import with_images
from rljob_worker.rewards.grade import Grade, Misuse, grades_of
from rljob_worker.runtime.endpoint import Endpoint, Rejected, Unavailable


def as_url(image: Image) -> str:
    return f"data:{header_of(image).get_format_mimetype()};base64,{base64.b64encode(image.data).decode()}"


class RewardService:
    route = ""

    def __init__(self, spec: RewardSpec) -> None:
        self._spec = spec
        self._endpoint = Endpoint(spec, self.route, spec.timeout, spec.concurrency or CONCURRENT_REQUESTS)

    async def start(self) -> None:
        self._endpoint.token()

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[Grade]:
        texts = [sample.text for sample in samples]
        body = {"prompt": row.prompt, "completions": texts, "answer": row.answer, "columns": row.columns}
        if row.images:
            body["images"] = list(map(as_url, row.images))
            body["columns"] = with_images(row.columns, range(len(row.images)))
        if episodes := [sample.episode for sample in samples if sample.episode]:
            body["messages"] = [episode.prompt + episode.unmarked for episode in episodes]
        try:
            reply = await self._endpoint.post(body)
        except (Rejected, Unavailable) as failure:
            return [Grade(error=str(failure))] * len(samples)
        if (value := reply.value) is None:
            raise Misuse(f'{reply.told}. It must answer with JSON such as {{"rewards": [1.0, 0.0]}}.')
        return grades_of(value.get("rewards", value) if isinstance(value, dict) else value, len(samples))

    def close(self) -> None:
        """It holds nothing."""
