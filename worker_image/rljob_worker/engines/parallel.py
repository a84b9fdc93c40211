"""What all backends share: splitting a call among ranks, the weight stream and the checkpoint's format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, TypeVar, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from rljob_api.dimensions import Dimensions
from rljob_api.errors import UserError
from rljob_worker.core.batch import Batch
from rljob_worker.engines.base import EngineConfig, Loss, TrainResult
from rljob_worker.engines.blueprint import Blueprint
from rljob_worker.engines.grid import Grid
from rljob_worker.engines.offload import Offloaded
from rljob_worker.engines.stage import stages_of_modules
from rljob_worker.engines.stored import StoredWeights
from rljob_worker.engines.update_counter import UpdateCounter
from rljob_worker.engines.work import Work, halved, output_ranks, share_out
from rljob_worker.modeling.leaves import check_leaves
from rljob_worker.modeling.loading import compute_dtype
from rljob_worker.modeling.outputs import LOGPROBS_ONLY, Outputs, Wants
from rljob_worker.runtime.out_of_memory import RestartSmaller, halving_warning, is_out_of_memory
from rljob_worker.weights.pieces import Piece

# A trained weight in float32, and AdamW's two running means of it.
Kind = Literal["weight", "exp_avg", "exp_avg_sq"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_T = TypeVar("_T")


class CallAbandoned(Exception):
    """Every rank raises it, with nothing left of the call, when some rank has run out of memory."""


class ParallelEngine(ABC):
    """A backend runs micro-batches, updates, and reads and writes whole tensors by their Hugging Face names."""

    def __init__(self, config: EngineConfig, blueprint: Blueprint, grid: Grid) -> None:
        self._config, self._blueprint, self._grid = config, blueprint, grid
        self._spec, self._trained = config.replica.model, config.replica.trained
        self._device = grid.ranks.device
        self._dtype = compute_dtype("float32" if config.replica.backend == "mock" else self._spec.dtype, self._device)
        self._counter = UpdateCounter(scales=self._dtype == torch.float16)
        self._sizes = Dimensions.read(blueprint.model_config.to_dict())
        self._packer = blueprint.packer
        check_leaves(self._device, self._dtype)
        grid.connect()
        self._offloaded: Offloaded | None = None
        holders = self._stages_by_name()
        self._owners = {name: min(stages) for name, stages in holders.items()}
        self._held = [name for name, stages in holders.items() if grid.index("pipeline") in stages]
        self._tied_across_stages = [name for name in self._held if len(holders[name]) > 1]

    @abstractmethod
    def _run(self, work: Work) -> None:
        """Every micro-batch's forward pass and, if the work trains, its backward pass."""

    @abstractmethod
    def _update(self, work: Work, learning_rate: float) -> float:
        """Runs the work and returns the gradient's norm. If that is finite, it also clips and updates."""

    @abstractmethod
    def _read(self, name: str, kind: Kind) -> Tensor:
        """A whole tensor that this stage holds. A collective of the stage's ranks."""

    @abstractmethod
    def _own_pieces(self, name: str, cuts: int | None, merged: bool) -> list[Piece]:
        """Of a weight that this stage holds, which may be cut along `cuts` dimensions. A collective of its ranks."""

    @abstractmethod
    def _write(self, name: str, kind: Kind, whole: Tensor) -> None:
        """Keeps this rank's part of a tensor that its stage holds."""

    @abstractmethod
    def _publish(self) -> None:
        """Makes the model compute with, and the optimizer go on from, what was written."""

    @abstractmethod
    def _device_tensors(self) -> Iterable[Tensor]:
        """A frozen model's weights, as they lie in this rank's memory."""

    @property
    def model_config(self) -> Any:
        return self._blueprint.model_config

    def forward(self, batch: Batch, wants: Wants = LOGPROBS_ONLY) -> Outputs:
        return self.evaluate(batch, None, wants)[0]

    def evaluate(self, batch: Batch, loss: Loss | None, wants: Wants = LOGPROBS_ONLY) -> tuple[Outputs, float]:
        self._bring_back()
        with torch.no_grad():
            work, _ = self._within_memory(self._run, batch, wants, loss, trains=False)
        return work.gather()[:2]

    def train_batch(self, batch: Batch, loss: Loss, learning_rate: float, wants: Wants = LOGPROBS_ONLY) -> TrainResult:
        if not self._trained:
            raise ValueError(f"{self._config.replica.name} is frozen")
        with torch.enable_grad():
            update = partial(self._update, learning_rate=learning_rate)
            work, grad_norm = self._within_memory(update, batch, wants, loss, trains=True)
        updated = math.isfinite(grad_norm)
        outputs, total, operations = work.gather(self._sizes)
        if updated or math.isfinite(total):  # a loss that is not finite is no fault of the loss scale
            self._counter.record(updated)
        # A backward pass costs a forward pass for the inputs' gradients, and another for the weights'.
        operations *= 2 if self._spec.lora else 3
        return TrainResult(total, outputs, grad_norm, updated, operations, work.expert_metrics())

    def data_parallel_shares(self, batch: Batch) -> list[list[int]]:
        shares = share_out(batch, self._config, self._grid, self._packer)
        return [sorted(index for micro_batch in share for index in micro_batch) for share in shares]

    def place(self, batch: Batch) -> Tensor:
        return output_ranks(share_out(batch, self._config, self._grid, self._packer), self._grid)

    def weights(self, adapters_apart: bool = False) -> Iterator[tuple[str, Tensor]]:
        self._bring_back()
        for name, owner in self._owners.items():
            like = self._blueprint.tensors[name]
            dtype = self._dtype if like.is_floating_point() and not self._trained else like.dtype
            if owner == self._grid.index("pipeline"):
                weight = self._read(name, "weight").detach().to(self._device, dtype).contiguous()
            else:
                weight = torch.empty(like.shape, dtype=dtype, device=self._device)
            if self._grid.layout.pipeline > 1:
                dist.broadcast(weight, group=self._grid.group("pipeline"), group_src=owner)
            self._config.on_progress()
            yield name, weight

    def pieces(self, cuts: Mapping[str, int], merged: bool = True, exact: bool = False) -> Iterator[list[Piece]]:
        self._bring_back()
        trained = set(self._trained_names())
        for name, owner in self._owners.items():
            self._config.on_progress()
            own = self._own_pieces(name, cuts.get(name), merged) if owner == self._grid.index("pipeline") else []
            dtype = self._blueprint.tensors[name].dtype
            if exact and name in trained and any(piece.values.dtype != dtype for piece in own):
                own = [Piece.of(name, self._read(name, "weight"))]
            yield [piece._replace(values=piece.values.to(dtype)) for piece in own] if exact else own

    @property
    def adapted(self) -> Collection[str]:
        return ()

    def adapter_pieces(self) -> Iterator[list[Piece]]:
        return iter(())

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._bring_back()
        self._offloaded = None
        awaited, held = set(self._owners), set(self._held)
        for name, weight in weights:
            if name not in awaited or weight.shape != self._blueprint.tensors[name].shape:
                raise ValueError(f"{self._config.replica.name} expects no {name} of shape {list(weight.shape)}")
            awaited.remove(name)
            if name in held:
                self._write(name, "weight", weight.detach())
        self._publish()
        if awaited:
            raise ValueError(f"{self._config.replica.name} was not given {', '.join(sorted(awaited)[:5])}")

    def state(self) -> dict[str, Any]:
        """The same keys and whole shapes on every backend, so that a checkpoint loads into any other."""
        state = {f"{kind}.{name}": self._saved(name, kind) for name in self._trained_names() for kind in KINDS}
        return state | {"progress": self._counter.as_tensor()}

    def load_state(self, state: dict[str, Any]) -> None:
        for name in self._trained_names():
            for kind in KINDS:
                self._restore(name, kind, state[f"{kind}.{name}"])
        self._counter.load(state["progress"])
        self._publish()

    def adapters_off(self) -> AbstractContextManager[None]:
        return nullcontext()

    def offload(self) -> None:
        if not self._trained:
            self._offloaded = self._offloaded or Offloaded(self._device_tensors(), self._device)
            self._offloaded.release()

    def _piece_along_m(self, name: str, part: Tensor, along: int | None, cuts: int | None) -> Piece:
        """`part` is this rank's, of a weight that the ranks along m have cut evenly."""
        start = [0] * part.dim()
        if along is not None and cuts is not None and along >= cuts:
            part = torch.cat(self._grid.gather(part, "tensor"), along)
        elif along is not None:
            start[along] = self._grid.index("tensor") * part.shape[along]
        return Piece(name, tuple(self._blueprint.tensors[name].shape), tuple(start), part)

    def _within_memory(
        self, call: Callable[[Work], _T], batch: Batch, wants: Wants, loss: Loss | None, trains: bool
    ) -> tuple[Work, _T]:
        """Halves the micro-batch until the call fits: here if the backend can abandon it, or else by a restart."""
        while True:
            work = Work(batch, self._config, self._grid, self._packer, wants, loss, trains)
            try:
                return work, call(work)
            except CallAbandoned:
                self._config = replace(self._config, max_tokens=self._halved(batch))
                self._config.warn(halving_warning(f"The {self._config.replica.name} model", self._config.max_tokens))
            except Exception as error:
                if is_out_of_memory(error):
                    raise RestartSmaller(self._halved(batch)) from error
                raise

    def _halved(self, batch: Batch) -> int:
        if tokens := halved(batch, self._config, self._grid, self._packer):
            return tokens
        raise UserError(
            f"The {self._config.replica.name} model ran out of memory, and no smaller micro-batch would help: its "
            f"longest sequence has {max(batch.lengths.tolist(), default=0)} tokens. Turn on activationCheckpointing, "
            "raise c in the allocation, lower data.maxTokens or sampling.maxNewTokens, or use more devices.",
            "OutOfMemory",
        )

    def _norm(self, gradients: dict[str, Tensor], copies: Callable[[str], int]) -> float:
        """Over all ranks, with every weight counted once. `copies` of the stage's ranks hold the same part of each."""
        norms = torch.stack(torch._foreach_norm(list(gradients.values()))).tolist() if gradients else []
        counts = [copies(name) * (2 if name in self._tied_across_stages else 1) for name in gradients]
        own = sum(norm * norm / count for norm, count in zip(norms, counts, strict=True))
        return math.sqrt(sum(self._grid.ranks.all_gather(own)))

    def _clipping(self, norm: float) -> float:
        """What to divide a gradient of this norm by."""
        limit = self._spec.optimizer.max_grad_norm
        return max(1.0, (norm + 1e-6) / limit) if limit else 1.0

    def _bring_back(self) -> None:
        if self._offloaded:
            self._offloaded.restore()

    def _load_starting_weights(self) -> None:
        for name in self._held:
            self._load_starting_weight(name)
            self._config.on_progress()
        self._publish()

    def _load_starting_weight(self, name: str) -> None:
        self._write(name, "weight", self._blueprint.starting_weight(name))

    def _starting_experts(self, name: str) -> Callable[[int], Tensor]:
        """For a weight that stacks a layer's experts: what reads one of them."""
        if self._spec.random_weights:
            return self._blueprint.starting_weight(name).__getitem__
        return partial(self._stored.read_expert, name, self._blueprint.tensors[name].shape)

    @cached_property
    def _stored(self) -> StoredWeights:
        return StoredWeights(self._config.folder, self._blueprint.model, self._blueprint.aliases)

    def _trained_names(self) -> list[str]:
        trained = {name for name, weight in self._blueprint.model.named_parameters() if weight.requires_grad}
        return [name for name in self._held if name in trained]

    def _saved(self, name: str, kind: Kind) -> Tensor:
        """A rank's rows of the tensor, in host memory: backends' own flat partitions fit no other layout."""
        self._config.on_progress()
        whole = self._read(name, kind).detach().to("cpu")
        if self._grid.layout.shards * self._grid.layout.tensor == 1:
            return whole.clone()
        return distribute_tensor(whole, self._grid.host_mesh(), [Shard(0)], src_data_rank=None).clone()

    def _restore(self, name: str, kind: Kind, saved: Tensor) -> None:
        self._config.on_progress()
        self._write(name, kind, saved.full_tensor() if isinstance(saved, DTensor) else saved)

    def _stages_by_name(self) -> dict[str, set[int]]:
        stages, aliases = self._grid.layout.pipeline, self._blueprint.aliases
        if stages == 1:
            return {name: {0} for name in self._blueprint.tensors}
        modules = stages_of_modules(self._blueprint.model, stages)
        holders: dict[str, set[int]] = {}
        for alias, name in aliases.items():
            holders.setdefault(name, set()).update(at for path, at in modules.items() if alias.startswith(f"{path}."))
        return holders
