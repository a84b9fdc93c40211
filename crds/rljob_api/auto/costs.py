"""How long a step takes, from the models' sizes and the hardware's figures. It is meant for ranking allocations."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from rljob_api import memory
from rljob_api.dimensions import Dimensions
from rljob_api.hardware import Hardware
from rljob_api.plan import Plan, Replica
from rljob_api.spec import RLJobSpec

_BYTES_MOVED_BY_ADAMW = 32  # for each weight
_PASSES_OVER_A_TOKEN = 30  # how often a layer's norms, rotation and sums read or write its hidden state
_SERVER_DOWNLOAD_RATE = 2.5e9
_CHANGED_SHARE = 0.1  # of a version's bytes, what a server fetches after a step

Seconds = dict[str, float]  # by what they are spent on


@dataclass(frozen=True)
class Workload:
    """A step's batch. Rows are as long as they may be, and what is sampled half as long."""

    groups: int
    samples: int  # in a group
    shared: int  # tokens at the start of a group's sequences
    own: int  # tokens that follow in each

    @classmethod
    def of(cls, spec: RLJobSpec) -> Self:
        row, algorithm = memory.row_tokens(spec), spec.algorithm
        if algorithm.generates:
            sampled = max((memory.longest_sequence(spec) - row) // 2, 1)
            return cls(spec.batch_size, algorithm.samples_per_prompt, row, sampled)
        return cls(spec.batch_size, 2 if algorithm.row_kind == "pair" else 1, 0, row)

    @property
    def length(self) -> int:
        return self.shared + self.own


def model_seconds(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], hardware: Hardware) -> Seconds:
    """All of a step's calls but generation."""
    algorithm = spec.algorithm
    total: Seconds = defaultdict(float)
    # The first update's own forward pass gives the old log-probabilities, unless the policy moves or has moved.
    moves = algorithm.mini_batches * algorithm.update_epochs > 1 or algorithm.max_staleness > 0
    for replica in plan.replicas:
        for call in replica.calls:
            if call != "actor_inf" or moves:
                trains = call.endswith("_train")
                parts = algorithm.mini_batches if trains else 1
                once = _Call(spec, plan, replica, sizes[replica.name], hardware, trains, parts).seconds()
                for name, seconds in once.items():
                    total[name] += seconds * parts * (algorithm.update_epochs if trains else 1)
    return dict(total)


class _Call:
    """One forward pass over a batch, or one update on one of its `parts`, as its busiest rank sees it."""

    def __init__(
        self,
        spec: RLJobSpec,
        plan: Plan,
        replica: Replica,
        sizes: Dimensions,
        hardware: Hardware,
        trains: bool,
        parts: int,
    ) -> None:
        self._plan, self._replica, self._sizes, self._hardware, self._trains = plan, replica, sizes, hardware, trains
        self._layout = layout = replica.layout
        self._model = memory.ModelBytes(replica, sizes, hardware.gpu_bytes)
        self._work = work = Workload.of(spec)
        self._sequences = math.ceil(work.groups * work.samples / parts / layout.data)
        tokens = self._sequences * work.own + math.ceil(self._sequences / work.samples) * work.shared
        budget = memory.token_budget(spec, not hardware.cores, [sizes]) * layout.context
        budget = min(budget, math.ceil(tokens / (2 * layout.pipeline))) if layout.pipeline > 1 else budget
        # A group that no micro-batch holds is cut, and its prompt computed again.
        together = min(max((budget - work.shared) // work.own, 1), work.samples, self._sequences)
        pieces = math.ceil(self._sequences / together)
        self._tokens = self._sequences * work.own + pieces * work.shared
        self._count = math.ceil(pieces / max(budget // (work.shared + together * work.own), 1))
        self._layers = len(sizes.stack) / layout.pipeline
        self._recomputes = trains and replica.model.activation_checkpointing

    def seconds(self) -> Seconds:
        layout, hardware = self._layout, self._hardware
        passes = (2 if self._replica.model.lora else 3) if self._trains else 1
        layers, head = self._forward()
        computing, again = passes * (layers + head / layout.pipeline), self._recomputes * layers
        exchanging, gathering = self._exchanging(), self._gathering()
        if not hardware.cores:  # a GPU gathers the next layer while it computes this one
            gathering = max(gathering - computing - again, gathering / self._layers)
        # The last stage has the head, and all wait while the pipeline fills and drains.
        slowest = passes * (layers + head) + again + exchanging + gathering
        busy = computing + again + exchanging + gathering
        waiting = slowest * (1 + (layout.pipeline - 1) / self._count) - busy if layout.pipeline > 1 else 0
        # Processes that share a core take turns on it, and one's waiting is another's turn.
        crowding = max(layout.devices / hardware.cores, 1) if hardware.cores else 1
        updating = self._trains * self._model.optimizer() / 12 * _BYTES_MOVED_BY_ADAMW / hardware.memory_rate
        return {
            "computing": (computing + updating) * crowding,
            "recomputing": again * crowding,
            "communicating": (exchanging + gathering) * crowding,
            "waiting in the pipeline": max(waiting - busy * (crowding - 1), waiting / crowding),
        }

    def _forward(self) -> tuple[float, float]:
        """The seconds of a stage's layers, and of the output layer."""
        sizes, layout, hardware, work = self._sizes, self._layout, self._hardware, self._work
        rate, splits_all = hardware.operations * hardware.efficiency, self._replica.backend == "megatron"
        pairs = self._tokens * work.length // 2
        unsplit = 0 if splits_all else 2 * self._tokens * sizes.chosen_parameters
        products = (sizes.operations(self._tokens, pairs, 0) - unsplit) / layout.tensor + unsplit
        small_steps = self._tokens * self._layers * _PASSES_OVER_A_TOKEN * sizes.width / layout.context
        moved = (small_steps + self._count * self._model.computed_with) * self._model.number_bytes
        layers = products / (layout.pipeline * layout.context * rate) + moved / hardware.memory_rate
        starting = self._count * self._layers * hardware.layer_seconds * (2 if layout.tensor > 1 else 1)
        predictions = self._sequences * work.own if self._replica.role in ("actor", "reference", "teacher") else 0
        head = sizes.operations(0, 0, predictions) / (layout.context * (layout.tensor if splits_all else 1) * rate)
        return layers + starting if hardware.cores else max(layers, starting), head

    def _exchanging(self) -> float:
        """Activations, which the computation waits for."""
        layout, sizes = self._layout, self._sizes
        each_number = self._tokens / layout.context * self._model.number_bytes
        crossings = 1 + self._trains + self._recomputes
        # DTensor adds up the gradient of each projection's input by itself: five in a layer, where Megatron has two.
        sums = 2 * crossings + 3 * (self._trains and self._replica.backend == "fsdp")
        mixer, choices = sizes.stack[-1].mixer, sizes.stack[-1].choices
        heads = (mixer.products + mixer.cached) / (4 * layout.tensor)
        in_a_layer = (
            sums * self._collective(2 * sizes.width * each_number, layout.tensor, 1, self._count)
            + 4 * crossings * self._collective(heads * each_number, layout.context, layout.tensor, self._count)
            + (2 * crossings)
            * self._collective(choices * sizes.width * each_number, layout.expert, layout.tensor, self._count)
        )
        stride = layout.devices // layout.pipeline
        passed_on = self._collective(sizes.width * each_number, layout.pipeline, stride, self._count)
        return self._layers * in_a_layer + (1 + self._trains) * passed_on

    def _gathering(self) -> float:
        """Weights and gradients."""
        layout, model = self._layout, self._model
        rounds = self._count if model.stage == 3 and not model.keeps_whole else 1
        gathers = (2 if self._trains and not model.keeps_whole else 1) if model.stage == 3 else int(self._trains)
        each = gathers * model.number_bytes + 4 * self._trains * model.trained_share
        experts = model.own_experts if layout.expert > 1 else 0
        calls = rounds * self._layers * (gathers + self._trains)
        return sum(
            self._collective(rounds * each * weights, ranks, stride, calls, in_a_ring=True)
            for weights, ranks, stride in (
                (model.computed_with - experts, layout.shards, layout.tensor),
                (experts, layout.shards // layout.expert, layout.tensor * layout.expert),
            )
            if weights
        )

    def _collective(self, size: float, ranks: int, stride: int, calls: float, in_a_ring: bool = False) -> float:
        """`size` bytes in all of the `calls`, among ranks that are `stride` apart."""
        if ranks == 1:
            return 0
        hardware, in_a_pod = self._hardware, max(self._plan.devices_per_pod // stride, 1)
        # Rings use the network cards of all of a machine's ranks at once.
        between = min(hardware.network_rate * (in_a_pod if in_a_ring else 1), hardware.link_rate)
        rate = hardware.link_rate if ranks <= in_a_pod else between
        return size * (ranks - 1) / ranks / rate + calls * hardware.latency * math.log2(ranks)


def generation_seconds(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], hardware: Hardware) -> Seconds:
    """Sampling a step's batch, and giving the generators the new weights."""
    if (generation := plan.generation) is None:
        return {}
    actor, work, each = sizes["actor"], Workload.of(spec), generation.devices_each
    number_bytes = memory.ModelBytes(plan.replicas[0], actor, hardware.gpu_bytes).number_bytes
    sequences = math.ceil(work.groups * work.samples / generation.layout.data)
    prompts, sampled = math.ceil(sequences / work.samples) * work.shared, sequences * work.own
    held = memory.generator_tokens(spec, plan, sizes, hardware.gpu_bytes)
    running = min(max(held / (work.own + work.shared / work.samples), 1), sequences)
    # The longest completion ends the step, unless those of the steps ahead fill the batch meanwhile.
    rounds = max(sampled / running, 2 * work.own / (1 + spec.algorithm.max_staleness))
    last = actor.stack[-1]
    idle_experts = (1 - last.choices / last.experts) ** (sampled / rounds) if last.experts else 0
    weights = memory.generator_parameters(plan, actor) * (1 - idle_experts * actor.expert_parameters / actor.parameters)
    context = work.shared + work.own // 2
    read = (rounds * weights + sampled * context * actor.served_per_token / each) * number_bytes
    products = actor.operations(prompts + sampled, prompts * work.shared // 2 + sampled * context, sampled)
    seconds = read / hardware.memory_rate + products / (each * hardware.operations * hardware.efficiency)
    if each > 1:
        summed = 2 * (prompts + sampled) * actor.width * number_bytes * (each - 1) / each
        seconds += 2 * len(actor.stack) * (summed / hardware.link_rate + rounds * hardware.latency * math.log2(each))
    # On a GPU a round is one graph, with a tenth of the cost of starting its kernels.
    seconds += rounds * len(actor.stack) * hardware.layer_seconds * (1 if hardware.cores else 0.1)
    seconds *= max(generation.layout.devices / hardware.cores, 1) if hardware.cores else 1
    size = actor.parameters * number_bytes * spec.algorithm.trains
    between = hardware.network_rate * plan.devices_per_pod if plan.trainer_pods > 1 else math.inf
    gathered = size / min(hardware.link_rate, between)
    moving = size * _CHANGED_SHARE / _SERVER_DOWNLOAD_RATE if generation.decoupled else gathered
    return {"generating": seconds, "moving weights": moving}


def step_seconds(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], hardware: Hardware) -> Seconds:
    """Of generation, only what the trainer waits for. Rewards, tools and checkpoints are left out."""
    training, generating = (part(spec, plan, sizes, hardware) for part in (model_seconds, generation_seconds))
    if spec.algorithm.max_staleness:
        alone, together = sum(generating.values()), sum(training.values())
        if hardware.cores:  # both sides' work must pass through the same cores
            shares = [min(devices / hardware.cores, 1) for devices in (plan.generation_devices, plan.trainer_devices)]
            alone = max(alone, shares[0] * alone + shares[1] * together)
        generating = {"generating": max(alone - together, 0)}
    return {name: seconds for name, seconds in (training | generating).items() if seconds > 0}
