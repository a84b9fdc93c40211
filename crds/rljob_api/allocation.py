"""The grammar of `spec.allocation`."""

import functools
import math
import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, cast, get_args

from rljob_api.errors import ManifestError, suggest

Call = Literal[
    "actor_gen", "actor_inf", "actor_train", "critic_inf", "critic_train", "ref_inf", "rew_inf", "teacher_inf"
]
GenerationBackend = Literal["hf", "vllm", "sglang"]

CALLS: tuple[Call, ...] = get_args(Call)
GENERATION_BACKENDS: tuple[str, ...] = get_args(GenerationBackend)
TRAINING_BACKENDS = ("hf", "fsdp", "deepspeed", "megatron", "mock", "mock_train")
AUTO = "auto"
MAX_ALLOCATION_LENGTH = 512
MAX_DEVICES = 65536

_FALLBACK = "*"


class Dimension(NamedTuple):
    name: str  # a field of Layout
    letters: str  # the first is the one that is written
    takes_devices: bool = True
    generates: bool = True  # whether a generator can have it
    written_at_one: bool = True


DIMENSIONS = (
    Dimension("data", "d"),
    Dimension("tensor", "mt"),
    Dimension("pipeline", "p"),
    Dimension("context", "c", generates=False, written_at_one=False),
    Dimension("expert", "e", takes_devices=False, generates=False, written_at_one=False),
)
_BY_LETTER = {letter: dimension for dimension in DIMENSIONS for letter in dimension.letters}
_LETTERS = ", ".join(dimension.letters[0] for dimension in DIMENSIONS)


@dataclass(frozen=True)
class Layout:
    """How one model is spread over devices. Neighbouring ranks form a tensor group, then context, data and pipeline."""

    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1

    @property
    def devices(self) -> int:
        return math.prod(self.size(dimension) for dimension in DIMENSIONS if dimension.takes_devices)

    @property
    def shards(self) -> int:
        """The ranks that compute on different tokens with the same layers, and so can share out their weights."""
        return self.data * self.context

    def size(self, dimension: Dimension) -> int:
        return int(getattr(self, dimension.name))

    def with_sizes(self, **sizes: int) -> Self:
        """On the same devices: d takes those that are set free."""
        changed = replace(self, **sizes)
        return replace(changed, data=changed.data * self.devices // changed.devices)

    def for_generation(self) -> Self:
        return self.with_sizes(**{dimension.name: 1 for dimension in DIMENSIONS if not dimension.generates})

    def __str__(self) -> str:
        written = (dimension for dimension in DIMENSIONS if dimension.written_at_one or self.size(dimension) > 1)
        return "".join(f"{dimension.letters[0]}{self.size(dimension)}" for dimension in written)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


@dataclass(frozen=True)
class Allocation:
    """`layouts` holds the trainer's devices by call, `*` being the fallback. `servers` is set when decoupled."""

    layouts: dict[str, Layout]
    training_backend: str | None = None
    servers: Layout | None = None
    generation_backend: GenerationBackend | None = None

    @property
    def trainer_devices(self) -> int:
        return next(iter(self.layouts.values())).devices

    def layout(self, call: Call) -> Layout:
        layout = self.layouts.get(call) or self.layouts.get(_FALLBACK)
        if layout is None:
            raise _error(f"the call {call} has no layout. Add `{call}:d{self.trainer_devices}`, or a fallback as `*:`.")
        return layout.for_generation() if call == "actor_gen" else layout


@functools.lru_cache(maxsize=256)
def parse_allocation(text: str) -> Allocation:
    if len(text) > MAX_ALLOCATION_LENGTH:
        raise _error(f"is longer than {MAX_ALLOCATION_LENGTH} characters.")
    if "|" in text:
        raise _error("`|` is not supported. To share devices, write one layout such as d4 and set generation.backend.")
    if re.search(r"[\[\]()]", text):
        raise _error("names and groups in brackets are not supported. Write, for example, sglang:d4t2+fsdp:d8.")
    sides = [_split_backend(side.strip()) for side in text.split("+")]
    if len(sides) == 1:
        return _shared(*sides[0])
    if len(sides) > 2:
        raise _error("has more than one `+`. Write generation servers, `+`, then the trainer: vllm.d4m1p1+d2m2p1.")
    return _decoupled(sides)


def _shared(backend: str | None, layouts: str) -> Allocation:
    if backend in GENERATION_BACKENDS and backend not in TRAINING_BACKENDS:
        raise _error(
            f"names only generation servers. Add the trainer's devices, as in {backend}.{layouts}+d1m1p1, "
            f"or write {layouts} and set generation.backend: {backend}."
        )
    return Allocation(_parse_layouts(layouts), backend)


def _decoupled(sides: list[tuple[str | None, str]]) -> Allocation:
    # `hf` also names a training backend, so it generates only where the other side does not.
    servers, trainer = sorted(sides, key=lambda side: (side[0] not in GENERATION_BACKENDS, side[0] == "hf"))
    if servers[0] not in GENERATION_BACKENDS:
        raise _error("one side of `+` must name a generation backend (hf, vllm or sglang), as in vllm.d4m1p1+d2m2p1.")
    if trainer[0] is not None and trainer[0] not in TRAINING_BACKENDS:
        raise _error("both sides of `+` name a generation backend. One is the trainer's, as in vllm.d4m1p1+d2m2p1.")
    layouts = _parse_layouts(trainer[1])
    if "actor_gen" in layouts:
        raise _error("actor_gen runs on the generation servers here. Remove its layout from the trainer's side.")
    server_layout = _parse_layout(servers[1], generates=True)
    return Allocation(layouts, trainer[0], server_layout, cast(GenerationBackend, servers[0]))


def _split_backend(side: str) -> tuple[str | None, str]:
    backends = dict.fromkeys(GENERATION_BACKENDS + TRAINING_BACKENDS)
    match = re.fullmatch(r"([A-Za-z_]+)([.:])(.*)", side, re.DOTALL)
    if match is None or (match[2] == ":" and match[1] in CALLS):
        return None, side
    if match[1] not in backends:
        kind, choices = ("backend", backends) if match[2] == "." else ("call or backend", [*CALLS, *backends])
        raise _error(f"unknown {kind} `{match[1]}`. {suggest(match[1], choices)}")
    return match[1], match[3]


def _parse_layouts(text: str) -> dict[str, Layout]:
    if ":" not in text:
        return {_FALLBACK: _parse_layout(text)}
    layouts: dict[str, Layout] = {}
    for entry in text.split(","):
        call, colon, layout = (part.strip() for part in entry.partition(":"))
        if not colon:
            raise _error(f"`{entry}` needs a call and a layout, as in actor_gen:d4 or *:d2m2.")
        if call not in (*CALLS, _FALLBACK):
            raise _error(f"unknown call `{call}`. {suggest(call, [*CALLS, _FALLBACK])}")
        if call in layouts:
            raise _error(f"the call {call} is given twice. Keep one layout for it.")
        layouts[call] = _parse_layout(layout, generates=call == "actor_gen")
    if len({layout.devices for layout in layouts.values()}) > 1:
        sizes = ", ".join(f"{call} takes {layout.devices}" for call, layout in layouts.items())
        raise _error(f"calls share the same devices, so d·c·m·p must be equal for all of them, but {sizes}.")
    return layouts


def _parse_layout(text: str, generates: bool = False) -> Layout:
    layout = Layout(**_parse_sizes(text))
    if layout.devices > MAX_DEVICES:
        raise _error(f"`{text}` takes more than the limit of {MAX_DEVICES} devices.")
    if generates and layout != layout.for_generation():
        lacking = next(each for each in DIMENSIONS if not each.generates and layout.size(each) > 1)
        raise _error(
            f"a generator has no {lacking.name} parallelism (`{lacking.letters[0]}`). "
            f"In place of `{text}`, write {layout.for_generation()}."
        )
    if layout.shards % layout.expert:
        nearest = replace(layout, expert=max(size for size in divisors(layout.shards) if size < layout.expert))
        raise _error(
            f"e takes no devices of its own. It spreads the experts over the d·c ranks and must divide them, but "
            f"`{text}` has {layout.shards}. Write {nearest}, or {replace(layout, data=_least_data(layout))}."
        )
    return layout


def _least_data(layout: Layout) -> int:
    """The next d that makes room for its e."""
    step = layout.expert // math.gcd(layout.expert, layout.context)
    return -(-layout.data // step) * step


def _parse_sizes(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    rest = text.strip()
    if not rest:
        raise _error("a layout is missing. Write one such as d2m1p1.")
    while rest:
        match = re.match(r"([a-z])([0-9]+)", rest)
        if match is None or match[1] not in _BY_LETTER:
            raise _error(f"cannot read `{rest}` in `{text}`. A layout is any of {_LETTERS} with numbers, as in d2m1p1.")
        letter, size, rest = match[1], int(match[2]), rest[match.end() :]
        name = _BY_LETTER[letter].name
        if name in sizes:
            raise _error(f"`{text}` gives {name} parallelism twice. Give each of {_LETTERS} once.")
        if size == 0:
            raise _error(f"`{letter}0` in `{text}` takes no devices. Write {letter}1 or leave it out.")
        sizes[name] = size
    return sizes


def _error(message: str) -> ManifestError:
    return ManifestError(f"spec.allocation: {message}")
