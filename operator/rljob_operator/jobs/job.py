"""An RLJob as the operator holds it."""

from dataclasses import dataclass, field
from functools import cached_property

from rljob_api.auto.choice import Choice, with_choice
from rljob_api.errors import UserError
from rljob_api.lifecycle import Cause, Obstacle
from rljob_api.plan import Plan, make_plan
from rljob_api.spec import RLJobSpec
from rljob_api.status import JobStatus, Steering
from rljob_api.steering import with_values
from rljob_api.validation import parse_spec
from rljob_operator.jobs.names import Key, Names
from rljob_operator.kube.kinds import Object


class Blocked(Exception):
    """The job cannot go on, for now or for good."""

    def __init__(self, reason: str, message: str, fatal: bool = False) -> None:
        super().__init__(message)
        self.obstacle = Obstacle(Cause(reason, message), fatal)


@dataclass
class Definition:
    """One generation of the spec, with any allocation chosen for it. It is parsed when first used, and once."""

    written: Object
    generation: int
    choice: Choice | None = None
    accepted: Steering | None = None

    @cached_property
    def parsed(self) -> tuple[RLJobSpec, Plan] | Cause:
        """After an edit that made it invalid, it has the training settings that were last accepted."""
        if self.refusal and self.accepted:
            return self._parse(with_values(self.written, self.accepted.values))
        return self._as_written

    @property
    def refusal(self) -> Cause | None:
        return self._as_written if isinstance(self._as_written, Cause) else None

    @cached_property
    def _as_written(self) -> tuple[RLJobSpec, Plan] | Cause:
        return self._parse(self.written)

    def _parse(self, written: Object) -> tuple[RLJobSpec, Plan] | Cause:
        try:
            spec = with_choice(parse_spec(written), self.choice)
            return spec, make_plan(spec)
        except UserError as error:
            return Cause(error.reason, str(error))


@dataclass(frozen=True)
class Job:
    names: Names
    version: int
    labels: dict[str, str]
    deleting: bool
    definition: Definition
    status: JobStatus = field(repr=False)

    @classmethod
    def read(cls, body: Object, earlier: "Job | None" = None) -> "Job":
        metadata = body["metadata"]
        names = Names(metadata["namespace"], metadata["name"], metadata["uid"])
        status = JobStatus.model_validate(body.get("status") or {})
        definition = Definition(body["spec"], metadata["generation"], status.choice, status.steering)
        known = earlier.definition if earlier and earlier.names == names else None
        if known and (known.generation, known.choice) == (definition.generation, definition.choice):
            definition = known
        labels, deleting = metadata.get("labels") or {}, "deletionTimestamp" in metadata
        return cls(names, int(metadata["resourceVersion"]), labels, deleting, definition, status)

    @property
    def key(self) -> Key:
        return Key(self.names.namespace, self.names.name)

    @property
    def uid(self) -> str:
        return self.names.uid

    @property
    def secret_name(self) -> str:
        """The Secret holds the spec and cannot change, so every edit of the training settings brings a new one."""
        generation = self.status.steering.generation if self.status.steering else 1
        return self.names.stem if generation == 1 else f"{self.names.stem}-edit-{generation}"

    @property
    def spec(self) -> RLJobSpec:
        return self._valid()[0]

    @property
    def plan(self) -> Plan:
        return self._valid()[1]

    def _valid(self) -> tuple[RLJobSpec, Plan]:
        parsed = self.definition.parsed
        if isinstance(parsed, Cause):
            raise Blocked(*parsed, fatal=True)
        return parsed
