"""What the control side (the operator or the local runner) and a worker tell each other."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from rljob_api.auto.choice import Choice
from rljob_api.status import Edit, Needs

WorkerRole = Literal["trainer", "generation"]

# A worker is `python -m rljob_worker`, in the job's working directory, with these in its environment.
ASSIGNMENT_VARIABLE = "RLJOB_ASSIGNMENT"  # an Assignment as JSON
TOKEN_VARIABLE = "RLJOB_TOKEN"  # opens every route; sent as `Authorization: Bearer`
READ_TOKEN_VARIABLE = "RLJOB_READ_TOKEN"  # opens only the routes that report
LOG_FORMAT_VARIABLE = "RLJOB_LOG_FORMAT"  # optional; `json` makes each log line a JSON object

MAX_REPLY_BYTES = 1 << 20  # of the routes that report; a list that would be longer is cut short
MAX_OUTCOME_BYTES = 4096
MAX_EDITS = 64  # in a report and in the status; job.json has all
DEVICE_FAULT = "DeviceFault"  # an Outcome's reason that blames the node

HTTP_PORT = 8000
RENDEZVOUS_PORT = 29500

HEALTH_ROUTE = "/healthz"  # no token; 200 while the process serves
REPORT_ROUTE = "/report"  # a Report; both roles
HISTORY_ROUTE = "/history"  # trainer 0: a JSON list of metrics.jsonl's lines after `?after=STEP`, 1000 at most
SAMPLES_ROUTE = "/samples"  # trainer 0: a JSON list of samples.jsonl's lines for `?step=STEP`, or for the last step
METRICS_ROUTE = "/metrics"  # Prometheus text; both roles


class Message(BaseModel):
    """Unknown fields pass, so that an operator and workers of different releases understand each other."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, frozen=True)


class Assignment(Message):
    """One worker's part in a job."""

    role: WorkerRole
    job_name: str
    job_uid: str  # a new job of the same name has another, and so never resumes the old one's checkpoints
    spec_file: str  # `spec.as_written()` as JSON
    index: int = 0  # which trainer pod or generation server
    attempt: int = 0  # grows with every start of the trainer pods
    accelerator: Literal["cpu", "cuda"] = "cpu"
    threads: int | None = None  # for each device; None sizes them to the CPUs that the worker may use
    output: str  # the job's output folder, as a path or an fsspec URI
    job_outputs: dict[str, str] = {}  # the output folder of each job that `fromJob` names
    scratch: str  # an empty local folder of this worker's own
    outcome_file: str  # where the worker leaves its Outcome as JSON: the termination message in a pod
    followed: bool = False  # its history is being copied, so it waits a moment for that before it exits
    grace_seconds: float = 30.0  # between SIGTERM and SIGKILL
    host: str = "127.0.0.1"  # the address to listen on
    port: int = HTTP_PORT
    advertised_host: str = "127.0.0.1"  # how other workers reach this one
    weights_port: int = HTTP_PORT + 1  # where trainer 0 serves weights
    rendezvous: str = ""  # `host:port` of this attempt's trainer 0
    servers: list[str] = []  # `host:port` of generation servers; a host counts once for each address it resolves to
    choice: Choice | None = None  # stands in for `allocation: auto`. Without it, such a trainer only chooses one
    micro_batch_tokens: int | None = None  # in place of the spec's, since an earlier attempt ran out of memory
    requested: dict[WorkerRole, Needs] = {}  # what the operator has derived for the pods, if it does so


_Measure = Annotated[float, Field(ge=0, le=1e9)]


class Load(Message):
    """How the fleet keeps up with the trainer: means over the last batches that had these servers throughout."""

    servers: int = Field(ge=0, le=1 << 20)  # in service
    batches: int = Field(0, ge=0, le=1 << 20)
    seconds: _Measure = 0  # from one batch to the next
    waiting_seconds: _Measure = 0  # of those, for the batch's tokens, tools and rewards
    late_seconds: _Measure = 0  # how long after the trainer asked for it the batch's last token came
    early_seconds: _Measure = 0  # or how long before
    generating_seconds: _Measure = 0  # of the sample that had that token, without its tools
    longest_tokens: _Measure = 0  # of that sample
    token_seconds: _Measure = 0  # from one token of a sample to the next, with any wait for a server
    fastest_token_seconds: _Measure = 0  # the same in the fastest group: the least, and not a mean


class Checkup(Message):
    """What the ranks measured before they began."""

    network: str = ""
    slow_trainers: dict[int, float] = {}  # by pod, how many times longer than is usual its slowest rank took


class Report(Message):
    """How a worker is doing."""

    attempt: int = 0
    step: int = 0
    total_steps: int | None = None  # known once training has begun
    activity: str = ""  # what it is doing, in a few words
    waiting_for_servers: bool = False
    checkpoint_step: int | None = None
    rehearsal: bool = False
    result: str = ""  # once it has finished, what there is to say of its model
    load: Load | None = None  # trainer 0, with generation servers
    checkup: Checkup | None = None  # trainer 0, with several ranks
    # These come last, since the end of a pod's last words may be cut off.
    metrics: dict[str, float] = {}  # the last step's
    warnings: list[str] = []
    edits: list[Edit] | None = None  # oldest first; None until training has begun, or where they did not fit


class Ending(StrEnum):
    DONE = "done"
    FAILED = "failed"  # a retry cannot mend it
    RETRY = "retry"
    PREEMPTED = "preempted"  # told to stop; does not count against backoffLimit


class Outcome(Message):
    """A worker's last words, at most MAX_OUTCOME_BYTES as JSON. A worker that leaves none was killed."""

    ending: Ending
    reason: str = ""  # CamelCase
    message: str = ""
    time: float = 0.0  # of the cause, as Unix time, to tell the first failure from those that followed it
    choice: Choice | None = None  # of a trainer that was there to choose the allocation
    micro_batch_tokens: int | None = Field(None, ge=1, le=1 << 31)  # it ran out of memory, and this many may fit
    needs: dict[WorkerRole, Needs] = {}  # the pods requested less than this
    report: Report | None = None  # last, since the end may be cut off
