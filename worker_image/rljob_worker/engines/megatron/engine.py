"""Megatron Core's tensor, sequence, pipeline, expert and data parallelism, with its distributed optimizer."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from torch import Tensor

from rljob_worker.engines.adam_state import create_moments, set_learning_rate, set_updates
from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.blueprint import Blueprint
from rljob_worker.engines.grid import Dimension, Grid
from rljob_worker.engines.megatron.model import PackedModel
from rljob_worker.engines.megatron.places import Place, place_of, places_of_expert, stacks_experts
from rljob_worker.engines.megatron.setup import Settings, activate, check_supported
from rljob_worker.engines.parallel import Kind, ParallelEngine
from rljob_worker.engines.stage import recompute_in_backward
from rljob_worker.engines.work import Work
from rljob_worker.weights.pieces import Piece


class MegatronEngine(ParallelEngine):
    def __init__(self, config: EngineConfig, blueprint: Blueprint, grid: Grid) -> None:
        super().__init__(config, blueprint, grid)
        check_supported(blueprint)
        settings = Settings(blueprint, self._spec, grid.layout, self._dtype)
        activate(grid.layout)
        model_parallel_cuda_manual_seed(0)  # sequence parallelism asks for these generators, though nothing draws
        self._model = PackedModel(settings.transformer, config, blueprint, grid)
        self._model.to(self._device).requires_grad_(self._trained)
        self._places = {name: place_of(name, settings.transformer) for name in self._held if not stacks_experts(name)}
        own_experts = range((settings.transformer.num_moe_experts or 0) // grid.layout.expert)
        self._experts = {
            name: [places_of_expert(name, expert, settings.transformer) for expert in own_experts]
            for name in filter(stacks_experts, self._held)
        }
        for place in chain(self._places.values(), *chain(*self._experts.values())):
            self._model.get_parameter(place.parameter).tensor_model_parallel = place.split_along is not None
        self._wrapped = self._model
        if self._trained:
            self._start_training(settings)
        self._load_starting_weights()

    def _start_training(self, settings: Settings) -> None:
        for layer in self._model.decoder.layers if self._spec.activation_checkpointing else ():
            recompute_in_backward(layer)
        self._wrapped = DistributedDataParallel(settings.transformer, settings.ddp, self._model)
        if settings.ddp.overlap_grad_reduce:
            settings.transformer.no_sync_func = self._wrapped.no_sync
        # With e above 1 it is two optimizers, one of them for the experts.
        self._optimizer = get_megatron_optimizer(settings.optimizer, [self._wrapped], use_gloo_process_groups=False)
        self._partitioned = settings.optimizer.use_distributed_optimizer
        for each in self._optimizer.chained_optimizers:
            for group in each.optimizer.param_groups:
                group["weight_decay"] = settings.optimizer.weight_decay * group["wd_mult"]  # its scheduler's job
            create_moments(each.optimizer, each.get_parameters())

    def _run(self, work: Work) -> None:
        activate(self._grid.layout)
        # Megatron averages over ranks and micro-batches, where the losses must add up.
        factor = self._counter.factor * self._grid.layout.data * len(work)

        def forward_step(indices: Iterator[int], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            index = next(indices)
            inputs = work.inputs(index)

            def loss_of(hidden: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
                return work.finish(index, self._model.read(hidden, inputs, work.wants)) * factor, {}

            return model(inputs), loss_of

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(range(len(work))),
            model=self._wrapped,
            num_microbatches=len(work),
            seq_length=work.most_tokens,
            micro_batch_size=1,
            forward_only=not work.trains,
        )

    def _update(self, work: Work, learning_rate: float) -> float:
        self._wrapped.zero_grad_buffer()
        self._optimizer.zero_grad()
        self._run(work)
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm()) / self._counter.factor
        if math.isfinite(norm):
            gradients = [master.grad for each in self._optimizer.chained_optimizers for master in each.get_parameters()]
            torch._foreach_div_(gradients, self._counter.factor * self._clipping(norm))
            set_learning_rate(self._optimizer, learning_rate)
            self._optimizer.step_with_ready_grads()
        return norm

    def _own_run(self, parameter: Any, kind: Kind) -> tuple[Tensor, slice]:
        """This rank's float32 values of the flattened parameter, and where they belong in it."""
        optimizer = self._optimizer.chained_optimizers[0 if getattr(parameter, "allreduce", True) else -1]
        if not self._partitioned:
            master, run = getattr(parameter, "main_param", parameter), slice(None)
        elif parameter in optimizer.model_param_gbuf_map:
            group, index = optimizer.model_param_group_index_map[parameter]
            bounds = optimizer._get_model_param_range_map(parameter)["param"]
            master, run = optimizer.optimizer.param_groups[group]["params"][index], slice(bounds.start, bounds.end)
        else:
            return parameter.new_empty(0, dtype=torch.float32), slice(0)
        return (master if kind == "weight" else optimizer.optimizer.state[master][kind]).detach().view(-1), run

    def _spread(self, parameter: Any, kind: Kind) -> Tensor:
        """Shaped like the parameter, with zeros where other data-parallel ranks have the values."""
        own, run = self._own_run(parameter, kind)
        values = torch.zeros_like(parameter, dtype=torch.float32)
        values.view(-1)[run] = own
        return values

    def _read(self, name: str, kind: Kind) -> Tensor:
        if name not in self._experts:
            whole = self._read_place(self._places[name], kind, "data")
            return whole[: len(self._blueprint.tensors[name])]  # without the vocabulary's padding
        own = [torch.cat([self._read_place(at, kind, "expert_shard") for at in each]) for each in self._experts[name]]
        return torch.cat(self._grid.gather(torch.stack(own), "expert"))

    def _read_place(self, place: Place, kind: Kind, partitioned_along: Dimension) -> Tensor:
        parameter = self._model.get_parameter(place.parameter)
        part = place.view(self._spread(parameter, kind) if self._trained else parameter.detach()).flatten(0, 1)
        if self._trained and self._partitioned:
            part = self._grid.sum(part.contiguous(), partitioned_along)
        if place.split_along is not None:
            part = torch.cat(self._grid.gather(part, "tensor"), place.split_along)
        return part

    def _own_pieces(self, name: str, cuts: int | None, merged: bool) -> list[Piece]:
        """From the weights that it computes with. An expert is gathered along m, since files hold it in one piece."""
        whole = tuple(self._blueprint.tensors[name].shape)
        if name not in self._experts:
            piece = self._piece_along_m(name, self._computed_with(place := self._places[name]), place.split_along, cuts)
            rows = max(whole[0] - piece.start[0], 0)  # without the vocabulary's padding
            return [piece._replace(values=piece.values[:rows])]
        if cuts == 0:
            return [Piece.of(name, self._read(name, "weight"))]
        pieces, own = [], self._experts[name]
        for expert, places in enumerate(own, start=self._grid.index("expert") * len(own)):
            rows_of = [self._piece_along_m(name, self._computed_with(at), at.split_along, 0).values for at in places]
            pieces.append(Piece(name, whole, (expert, 0, 0), torch.cat(rows_of)[None]))
        return pieces

    def _computed_with(self, place: Place) -> Tensor:
        return place.view(self._model.get_parameter(place.parameter).detach()).flatten(0, 1)

    def _write(self, name: str, kind: Kind, whole: Tensor) -> None:
        if name in self._experts:
            self._write_experts(name, kind, whole.__getitem__)
        else:
            self._write_place(self._places[name], kind, whole)

    def _write_experts(self, name: str, kind: Kind, read: Callable[[int], Tensor]) -> None:
        own = self._experts[name]
        for expert, places in enumerate(own, start=self._grid.index("expert") * len(own)):
            for place, rows in zip(places, read(expert).chunk(len(places)), strict=True):
                self._write_place(place, kind, rows)

    def _write_place(self, place: Place, kind: Kind, whole: Tensor) -> None:
        part = whole
        parameter = self._model.get_parameter(place.parameter)
        if place.split_along is not None:
            part = whole.chunk(self._grid.layout.tensor, place.split_along)[self._grid.index("tensor")]
        part = part.unflatten(0, (place.runs, -1))
        if self._trained:
            values = self._spread(parameter, kind)
            place.view(values)[:, : part.shape[1]].copy_(part)
            own, run = self._own_run(parameter, kind)
            own.copy_(values.view(-1)[run])
        if kind == "weight":
            place.view(parameter.detach())[:, : part.shape[1]].copy_(part)

    def _load_starting_weight(self, name: str) -> None:
        if name in self._experts:
            self._write_experts(name, "weight", self._starting_experts(name))
        else:
            super()._load_starting_weight(name)

    def _publish(self) -> None:
        for each in self._optimizer.chained_optimizers if self._trained else ():
            set_updates(each.optimizer, self._counter.updates)

    def _device_tensors(self) -> Iterable[Tensor]:
        return self._model.parameters()
