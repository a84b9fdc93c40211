"""What a trainer and a generation server say to each other, whatever the backend. POSTs are in MessagePack."""

from typing import Any, TypeVar

import msgpack
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from rljob_api.protocol import Message
from rljob_worker.core.records import Image
from rljob_worker.generation.base import Completion, Request
from rljob_worker.weights.release import Parcel
from rljob_worker.weights.staging import Version

STATE_ROUTE = "/state"  # GET: a ServerState
FETCH_ROUTE = "/fetch"  # POST a Fetch: the server pulls and checks a parcel while it goes on generating
SERVE_ROUTE = "/serve"  # POST a Serve: it patches its copy, and only then hands back what is running and loads it
GENERATE_ROUTE = "/generate"  # POST a Generate

MAX_BODY_BYTES = 256 << 20
MAX_SAMPLES = 4096

# A reply to a POST sends a nil this often until it is ready, so that a long call can be told from a lost one.
HEARTBEAT = msgpack.packb(None)
HEARTBEAT_SECONDS = 0.5
CONTENT_TYPE = "application/vnd.msgpack"

_Kind = TypeVar("_Kind", bound=Message)


class ServerState(Message):
    parcels: tuple[str, ...] = ()  # on its disk, for other servers to pull too
    fetched: Version | None = None  # what its working copy is at
    serving: Version | None = None
    leaving: bool = False
    warnings: tuple[str, ...] = ()


class Fetch(Message):
    parcel: Parcel
    source: str | None = Field(None, max_length=512)  # a worker's `host:port`; None is the job's storage


class Serve(Message):
    version: Version
    way: list[Parcel]  # from its working copy to that version. It has fetched them
    keep: list[str]  # the parcels that others may still want from it


class Generate(Message):
    oldest: Version  # the server must serve this version, or a later one of the same attempt
    requests: list[Request] = Field(min_length=1, max_length=MAX_SAMPLES)

    @model_serializer(mode="wrap")
    def _with_each_image_once(self, plainly: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A group's requests have the same images, so they name them by their place in one list."""
        message: dict[str, Any] = plainly(self)
        places: dict[bytes, int] = {}
        for request in message["requests"]:
            request["images"] = [places.setdefault(image["data"], len(places)) for image in request["images"]]
        return message | {"images": list(places)} if places else message

    @model_validator(mode="before")
    @classmethod
    def _with_images_in_place(cls, message: Any) -> Any:
        if not isinstance(message, dict) or "images" not in message:
            return message
        try:
            images = [Image(memoryview(data).tobytes()) for data in message["images"]]
            requests = [each | {"images": [images[n] for n in each["images"]]} for each in message["requests"]]
        except (TypeError, LookupError):
            raise ValueError("a request names an image that the call does not hold") from None
        return {name: value for name, value in message.items() if name != "images"} | {"requests": requests}


class Reply(Message):
    """The status line is sent before the work is done, so a failure comes in here."""

    state: ServerState
    completions: list[Completion] = Field(default_factory=list)
    error: str | None = None
    invalid: bool = False  # the call itself is at fault: no other server would take it
    damaged: bool = False  # the weights were not what the trainer said


def to_body(message: Message) -> bytes:
    return bytes(msgpack.packb(message.model_dump()))


def from_body(kind: type[_Kind], body: bytes) -> _Kind:
    """Raises ValueError."""
    return kind.model_validate(msgpack.unpackb(body.lstrip(HEARTBEAT)))
