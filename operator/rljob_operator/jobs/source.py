"""Where a viewer's jobs come from: a cluster, or output folders."""

from collections.abc import Iterable
from typing import Protocol

from rljob_api.lifecycle import WorkerId
from rljob_operator.jobs.history import Json

MAX_EVENTS = 200
MAX_LOG_LINES = 1000
MAX_LOG_BYTES = 1 << 20


class Source(Protocol):
    """Jobs are as Kubernetes gives them. Methods block, and raise ApiError for what is missing or forbidden."""

    def viewer(self) -> Json:
        """`mode` (cluster or folders), `name` and `place`, for the page's header."""

    def jobs(self, namespaces: list[str]) -> tuple[list[tuple[Json, Json]], list[str] | None]:
        """Each job with its glance and what is `placed`, and the namespaces that were read, or None for all.

        `namespaces` are tried for a viewer who may not list the whole cluster.
        """

    def job(self, namespace: str, name: str) -> Json: ...

    def rights(self, job: Json) -> Json:
        """Whether the viewer may `suspend` and `scale` it."""

    def history(self, job: Json) -> Json:
        """`curves`, `marks` and the `glance`."""

    def samples(self, job: Json, step: int | None) -> Json:
        """The `lines` of the nearest `step` with any, or of the last, and the `steps` or `range` to choose from."""

    def sample_lines(self, job: Json, first_step: int) -> tuple[Iterable[bytes], int | None]:
        """Those of samples.jsonl from that step on, and of how many steps there are any if not of all."""

    def workers(self, job: Json) -> list[Json]:
        """Each pod or process: its `name`, `role`, `number`, `attempt`, `state` and `node`."""

    def placed(self, job: Json) -> dict[str, int] | None:
        """How many workers of each role hold devices now, or None if only the status can tell."""

    def worker_name(self, job: Json, worker: WorkerId) -> str: ...

    def events(self, job: Json) -> list[Json]:
        """The `time`, `type`, `reason`, `message` and `about` of each, newest first."""

    def log(self, job: Json, worker: str) -> str:
        """The end of one worker's log."""

    def suspend(self, job: Json, suspended: bool) -> None: ...

    def scale(self, job: Json, replicas: int) -> None: ...
