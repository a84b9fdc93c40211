"""One engine for hf, fsdp and mock. They differ only in how data parallelism and AdamW are done."""

import gc
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from rljob_api.allocation import Layout
from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.blueprint import Blueprint, materialize
from rljob_worker.engines.grid import Grid
from rljob_worker.engines.native.adamw import AdamW, local
from rljob_worker.engines.native.experts import keep_own_experts, spread_experts
from rljob_worker.engines.native.lora import Adapters, starting_adapter
from rljob_worker.engines.native.pipeline import run_pipeline
from rljob_worker.engines.native.sharding import (
    copies,
    keep_own_part,
    keep_whole,
    own_piece,
    shard_data,
    split_tensors,
    whole,
)
from rljob_worker.engines.native.traffic import Traffic
from rljob_worker.engines.parallel import CallAbandoned, Kind, ParallelEngine
from rljob_worker.engines.stage import Stage
from rljob_worker.engines.tensor_plan import tensor_plan
from rljob_worker.engines.work import Work
from rljob_worker.modeling.cpu.experts import take_experts_in_turn
from rljob_worker.modeling.cpu.products import reroute_linear_layers
from rljob_worker.modeling.cpu.recompute import cheap_results_recomputed
from rljob_worker.runtime.out_of_memory import is_out_of_memory
from rljob_worker.weights.pieces import Piece


class TorchEngine(ParallelEngine):
    def __init__(self, config: EngineConfig, blueprint: Blueprint, grid: Grid) -> None:
        super().__init__(config, blueprint, grid)
        options, is_mock = self._spec.backend_options, config.replica.backend == "mock"
        self._counter.loss_scale = options.get("init_scale", self._counter.loss_scale)
        self._counter.growth_interval = options.get("growth_interval", self._counter.growth_interval)
        self._sharded = grid.layout.shards > 1 and not is_mock
        self._plan = tensor_plan(blueprint.model) if grid.layout.tensor > 1 else {}

        model = blueprint.build(self._dtype)
        self._adapters = None
        if self._spec.lora and self._trained:
            self._adapters = Adapters(model, self._spec.lora, blueprint.field, trains_head=config.head != "language")
        self._tuned_for_cpu = self._device.type == "cpu" and not is_mock
        self._stage = Stage(model, config, grid, self._dtype)
        for parameter in model.parameters():
            # FSDP makes the copies that it computes with itself, from float32 shards.
            parameter.data = parameter.data.to(
                torch.float32 if self._sharded and parameter.requires_grad else self._dtype
            )
        split_tensors(model, self._plan, grid)
        if self._tuned_for_cpu:
            take_experts_in_turn(model)
        self._spread = set(spread_experts(model, grid) if grid.layout.expert > 1 else ())
        if self._sharded:
            shard_data(self._stage, grid, self._dtype, options.get("reshard_after_forward", not config.keeps_whole))
        # Along any other dimension, ranks exchange activations, for which no filler can stand in.
        self._can_abandon = grid.layout == Layout(grid.layout.data)
        if self._sharded and not hasattr(self._stage, "reset_iter_state"):  # an older torch
            self._can_abandon = False
        self._traffic = Traffic(self._stage)
        materialize(self._stage, self._device)
        if self._tuned_for_cpu:
            reroute_linear_layers(model)

        self._tensors = self._by_name(model)
        trained = {name: tensor for name, tensor in self._tensors.items() if tensor.requires_grad}
        self._optimizer = AdamW(trained, self._spec.optimizer, fused=options.get("fused", not is_mock))
        self._load_starting_weights()

    def adapters_off(self) -> AbstractContextManager[None]:
        return self._adapters.off() if self._adapters else nullcontext()

    def weights(self, adapters_apart: bool = False) -> Iterator[tuple[str, Tensor]]:
        if adapters_apart and self._adapters and self._grid.layout.pipeline == 1:
            return self._adapters.apart(self._held, lambda name: whole(self._tensor(name)))
        return super().weights()

    @property
    def adapted(self) -> Collection[str]:
        return [f"{layer}.weight" for layer in self._adapters.layers] if self._adapters else ()

    def adapter_pieces(self) -> Iterator[list[Piece]]:
        for name in self.adapted:
            assert self._adapters
            sides = self._adapters.factors(name, lambda side: whole(self._tensor(side))) if name in self._held else {}
            yield [Piece.of(f"{name}.{side}", tensor) for side, tensor in sides.items()]

    def _own_pieces(self, name: str, cuts: int | None, merged: bool) -> list[Piece]:
        if merged and self._adapters and self._adapters.names_on(name):
            return [Piece.of(name, self._read(name, "weight"))]
        return [own_piece(name, self._tensor(name), cuts)]

    def _load_starting_weight(self, name: str) -> None:
        if name in self._spread:
            keep_own_experts(self._tensor(name), self._starting_experts(name), self._grid)
        else:
            super()._load_starting_weight(name)

    def _by_name(self, model: Any) -> dict[str, Tensor]:
        named = {name.replace(".base_layer.", "."): t for name, t in model.state_dict(keep_vars=True).items()}
        return {self._blueprint.aliases.get(name, name): tensor for name, tensor in named.items()}

    def _run(self, work: Work) -> None:
        self._traffic.begin_call()
        ran_out = False
        try:
            self._pass_over(work)
        except Exception as error:
            if not (self._can_abandon and is_out_of_memory(error)):
                raise
            ran_out = True
        if ran_out:  # only out here has the error let go of the activations
            self._catch_up(work)
        if self._can_abandon and self._grid.ranks.any(ran_out):
            self._optimizer.drop_gradients()
            raise CallAbandoned

    def _catch_up(self, work: Work) -> None:
        work.give_up()
        gc.collect()
        if isinstance(self._stage, FSDPModule):
            self._stage.reset_iter_state()
            self._traffic.repeat_call()
            self._pass_over(work)  # which also takes up the whole gradients that FSDP was left with

    def _pass_over(self, work: Work) -> None:
        if self._grid.layout.pipeline > 1:
            run_pipeline(self._stage, work, self._grid, self._counter.factor)
        else:
            for index in range(len(work)):
                if self._sharded and self._config.keeps_whole:
                    keep_whole(self._stage, more_follow=index < len(work) - 1)
                with cheap_results_recomputed() if self._tuned_for_cpu and self._packer.packs else nullcontext():
                    loss = self._stage(work, index)
                if work.trains:
                    (loss * self._counter.factor).backward()
        for module in self._stage.modules() if self._sharded else ():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _update(self, work: Work, learning_rate: float) -> float:
        self._run(work)
        gradients = self._optimizer.take_gradients()
        self._add_up(gradients)
        norm = self._norm(gradients, lambda name: copies(self._tensors[name], self._grid)) / self._counter.factor
        if math.isfinite(norm):
            divisor = self._counter.factor * self._clipping(norm)
            self._optimizer.step(gradients, divisor, learning_rate, self._counter.updates)
        return norm

    def _add_up(self, gradients: dict[str, Tensor]) -> None:
        """The sums over ranks that neither FSDP nor DTensor has made."""
        ends = self._grid.end_stages() if self._grid.layout.pipeline > 1 else None
        for name, gradient in gradients.items():
            if not self._sharded:
                self._grid.sum(gradient, "expert_shard" if name in self._spread else "shard")
            if self._plan.get(name.rpartition(".")[0]) == "shared":
                self._grid.sum(gradient, "tensor")
            if name in self._tied_across_stages:
                dist.all_reduce(gradient, group=ends)

    def _tensor(self, name: str, kind: Kind = "weight") -> Tensor:
        return self._optimizer.tensors[kind].get(name, self._tensors[name])

    def _read(self, name: str, kind: Kind) -> Tensor:
        tensor = whole(self._tensor(name, kind))
        return self._adapters.merged(name, tensor, lambda side: whole(self._tensor(side))) if self._adapters else tensor

    def _write(self, name: str, kind: Kind, whole: Tensor) -> None:
        keep_own_part(self._tensor(name, kind), whole)
        # The new weight has any adapter merged into it, so the adapter starts again.
        for side in self._adapters.names_on(name) if self._adapters else ():
            keep_own_part(self._tensor(side), starting_adapter(side, self._tensor(side).shape, self._config.seed))

    def _publish(self) -> None:
        self._optimizer.copy_masters()

    def _device_tensors(self) -> Iterable[Tensor]:
        return map(local, self._tensors.values())

    def _trained_names(self) -> list[str]:
        return list(self._optimizer.parameters)

    def _saved(self, name: str, kind: Kind) -> Tensor:
        """The shards themselves, which torch.distributed.checkpoint can read and fill in any layout."""
        return self._tensor(name, kind).detach()

    def _restore(self, name: str, kind: Kind, saved: Tensor) -> None:
        local(self._tensor(name, kind)).copy_(local(saved))
