"""The quickest allocations of `spec.devices` whose memory estimate fits."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rljob_api import memory
from rljob_api.allocation import MAX_DEVICES, Layout, divisors
from rljob_api.auto.choice import Choice, with_choice
from rljob_api.auto.costs import Seconds, Workload, model_seconds, step_seconds
from rljob_api.backends import count_experts
from rljob_api.dimensions import Dimensions
from rljob_api.errors import ManifestError
from rljob_api.hardware import Hardware
from rljob_api.images import check_image_layouts, is_blind
from rljob_api.model_fit import Config, check_generation, check_replica, is_listed
from rljob_api.plan import DEVICES_PER_MACHINE, Plan, make_plan, needs_servers
from rljob_api.spec import RLJobSpec

_MOST_SPLITS = 16  # between the trainer and servers, evenly spaced
_LAYOUTS_KEPT = 3  # for each split, to be tried with every generator
_MOST_STAGES = 32


@dataclass(frozen=True)
class Option:
    choice: Choice
    seconds: Seconds
    memory: int  # bytes on a trainer's device

    def why_slower_than(self, best: "Option") -> str:
        more = {name: seconds - best.seconds.get(name, 0) for name, seconds in self.seconds.items()}
        cause = max(more, key=more.__getitem__)
        if self.choice.step_seconds == best.choice.step_seconds:
            return "about as fast"
        return f"{more[cause]:.3g} s more {cause}"


def find_options(spec: RLJobSpec, configs: Mapping[str, Config], hardware: Hardware) -> list[Option]:
    """The quickest first. `configs` holds each replica's config.json, by its name in the spec's provisional plan."""
    assert spec.devices
    search = _Search(spec, configs, hardware)
    # A few devices beyond whole machines can leave only slow layouts.
    counts = dict.fromkeys(filter(None, (spec.devices, spec.devices - spec.devices % search.per_machine)))
    if options := [option for count in counts for option in search.options(count)]:
        return sorted(options, key=lambda option: sum(option.seconds.values()))
    search.raise_unless_any_was_valid()
    nothing = f"spec.devices: no allocation of {spec.devices} fits in the memory of each {hardware}."
    enough = search.fewest_devices(spec.devices)
    more = f"{enough} devices would fit" + (", counting whole machines" if (enough or 0) > search.per_machine else "")
    raise ManifestError(f"{nothing} {more if enough else 'More would not help'}. {_ways_to_need_less(spec)}")


def _ways_to_need_less(spec: RLJobSpec) -> str:
    actor = spec.models.actor
    keeps_activations = "activation_checkpointing" in actor.model_fields_set and not actor.activation_checkpointing
    ways = {
        "no maxTokensPerMicroBatch": spec.max_tokens_per_micro_batch,
        "activationCheckpointing": keeps_activations,
        "lora": not actor.lora,
        "a lower data.maxTokens": True,
        "a lower sampling.maxNewTokens": spec.algorithm.generates,
    }
    return f"Less is needed with {', '.join(way for way, applies in ways.items() if applies)} or a smaller model."


class _Search:
    def __init__(self, spec: RLJobSpec, configs: Mapping[str, Config], hardware: Hardware) -> None:
        # The search sizes the fleet that the job starts with.
        limits = spec.generation.autoscale
        self._fleets = range(limits.min_replicas, limits.max_replicas + 1) if limits else range(MAX_DEVICES + 1)
        spec = spec.model_copy(update={"generation": spec.generation.model_copy(update={"autoscale": None})})
        self._spec, self._configs, self._hardware = spec, configs, hardware
        self._sizes: dict[str, Dimensions] = {}
        self._first_refusal: ManifestError | None = None
        self._any_valid = False
        plan = make_plan(spec)
        for replica in plan.replicas:
            check_replica(spec, replica, configs[replica.name])  # what no layout mends is refused in its own words
            if (sizes := Dimensions.read(configs[replica.name])) is None:
                raise ManifestError(
                    f"spec.allocation: auto needs the sizes of {replica.field}, and its config.json does not give "
                    f"them in the usual ways. Write an allocation such as d{spec.devices}, and remove spec.devices."
                )
            self._sizes[replica.name] = sizes
        if plan.generation:
            check_generation(spec, plan.generation, plan.replicas[0], configs["actor"])
        self._splittable = all(is_listed(replica, configs[replica.name]) for replica in plan.replicas)
        # Only the rows tell whether there are images, so a model that could be shown some is taken to be.
        shows = plan.replicas[0].backend not in ("deepspeed", "megatron")
        self._may_see_images = shows and not (spec.agent or spec.data.ignore_images or is_blind(configs["actor"]))
        self.per_machine = spec.trainer.devices_per_pod or DEVICES_PER_MACHINE
        actor = spec.models.actor
        written = "activation_checkpointing" in actor.model_fields_set
        self._checkpointing = (actor.activation_checkpointing,) if written else (False, True)
        is_free = hardware.gpu_bytes and not spec.max_tokens_per_micro_batch
        self._budgets = memory.BUDGETS if is_free else (memory.token_budget(spec, False, self._sizes.values()),)

    def options(self, devices: int) -> Iterator[Option]:
        for trainers in self._trainer_sizes(devices):
            servers = devices - trainers
            generators = [Layout((servers or trainers) // m, m) for m in self._tensor_sizes(servers or trainers)]
            generators = [each for each in generators if each.data in self._fleets]
            for layout in self._quickest_layouts(trainers, decoupled=servers > 0) if generators else ():
                for generator in generators if self._spec.algorithm.generates else [None]:
                    if option := self._best_settings(self._written(layout, generator, servers > 0)):
                        yield option

    def raise_unless_any_was_valid(self) -> None:
        """Then memory is not what is wrong."""
        if not self._any_valid:
            raise self._first_refusal or ManifestError(
                f"spec.generation.autoscale: no split of {self._spec.devices} devices starts with {self._fleets[0]} to "
                f"{self._fleets[-1]} servers. Widen those limits, or change spec.devices."
            )

    def fewest_devices(self, too_few: int) -> int | None:
        """In whole machines, beyond the first."""

        def fits(devices: int) -> bool:
            return any(self.options(devices))

        unit = self.per_machine
        if few := next(filter(fits, range(too_few + 1, unit + 1)), None):
            return few
        low = max(too_few // unit, 1)
        doubled = (1 << power for power in range(low.bit_length(), (MAX_DEVICES // 16 // unit).bit_length()))
        if (high := next((machines for machines in doubled if fits(machines * unit)), None)) is None:
            return None
        low = max(low, high // 2)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(middle * unit) else (middle, high)
        return high * unit

    def _trainer_sizes(self, devices: int) -> list[int]:
        """All devices, which generation then shares, or those that servers leave: whole machines, or part of one."""
        shared = [] if needs_servers(self._spec) else [devices]
        unit = self.per_machine if devices >= 2 * self.per_machine else 1
        step = unit * -(-devices // (unit * _MOST_SPLITS))
        small = (size for size in divisors(unit) if size < step)
        return shared + ([*small, *range(step, devices, step)] if self._spec.algorithm.generates else [])

    def _tensor_sizes(self, devices: int) -> list[int]:
        return [size for size in divisors(devices) if size <= (self.per_machine if self._splittable else 1)]

    def _layouts(self, devices: int) -> Iterator[Layout]:
        if not self._splittable:
            yield Layout(devices)
            return
        layers, experts = len(self._sizes["actor"].stack), count_experts(self._configs["actor"]) or 1
        for tensor, pipeline in itertools.product(self._tensor_sizes(devices), divisors(layers)):
            if devices % (tensor * pipeline) or pipeline > _MOST_STAGES:
                continue
            shards = devices // (tensor * pipeline)
            for context, expert in itertools.product(self._tensor_sizes(shards), divisors(experts)):
                if shards % expert == 0 and context * tensor <= self.per_machine:
                    yield Layout(shards // context, tensor, pipeline, context, expert)

    def _quickest_layouts(self, devices: int, decoupled: bool) -> list[Layout]:
        """Judged without the generator, whose own layout changes little for the trainer."""
        generator = Layout(1 if decoupled else devices) if self._spec.algorithm.generates else None
        found = {
            layout: sum(option.seconds.values())
            for layout in self._layouts(devices)
            if (option := self._best_settings(self._written(layout, generator, decoupled), generates=False))
        }
        return sorted(found, key=found.__getitem__)[:_LAYOUTS_KEPT]

    def _written(self, trainer: Layout, generator: Layout | None, decoupled: bool) -> str:
        if decoupled:
            return f"{self._spec.generation.backend or 'hf'}.{generator}+{trainer}"
        return str(trainer) if generator in (None, trainer.for_generation()) else f"actor_gen:{generator},*:{trainer}"

    def _best_settings(self, allocation: str, generates: bool = True) -> Option | None:
        """With the activation checkpointing and the micro-batch that are quickest for it, if any fit."""
        options = []
        for checkpointing in self._checkpointing:
            choice = Choice(allocation=allocation, activation_checkpointing=checkpointing, max_tokens_per_micro_batch=1)
            spec = with_choice(self._spec, choice)
            if (plan := self._valid_plan(spec, generates)) is None:
                return None
            for tokens in reversed(self._budgets):
                spec = spec.model_copy(update={"max_tokens_per_micro_batch": tokens})
                if (needed := self._memory(spec, plan)) is None:
                    break
                seconds = (step_seconds if generates else model_seconds)(spec, plan, self._sizes, self._hardware)
                options.append((sum(seconds.values()), needed, tokens, choice, seconds))
        if not options:
            return None
        # Rows may be shorter than was assumed, so of equally quick sizes the largest is taken.
        total, needed, tokens, choice, seconds = min(options, key=lambda option: (option[0], -option[2]))
        facts = {"step_seconds": float(f"{total:.3g}"), "hardware": str(self._hardware)}
        return Option(choice.model_copy(update={"max_tokens_per_micro_batch": tokens, **facts}), seconds, needed)

    def _valid_plan(self, spec: RLJobSpec, generates: bool) -> Plan | None:
        """By the very rules that a written allocation meets."""
        try:
            plan = make_plan(spec)
            for replica in plan.replicas:
                check_replica(spec, replica, self._configs[replica.name])
            if plan.generation and generates:
                check_generation(spec, plan.generation, plan.replicas[0], self._configs["actor"])
            if self._may_see_images:
                check_image_layouts(plan if generates else replace(plan, generation=None), "a row")
        except ManifestError as error:
            self._first_refusal = self._first_refusal or error
            return None
        self._any_valid = True
        return plan if generates else replace(plan, generation=None)

    def _memory(self, spec: RLJobSpec, plan: Plan) -> int | None:
        """On a trainer's device. None if that is too much, or a generator has no room for one sequence."""
        hardware = self._hardware
        needs = memory.estimate_memory(spec, plan, self._sizes, hardware.gpu_bytes)
        if needs["trainer"] > memory.FILLED_SHARE * hardware.memory or needs.get("generation", 0) > hardware.memory:
            return None
        if plan.generation:
            work, held = Workload.of(spec), memory.generator_tokens(spec, plan, self._sizes, hardware.gpu_bytes)
            if held < work.shared + 2 * work.own:
                return None
        return needs["trainer"]
