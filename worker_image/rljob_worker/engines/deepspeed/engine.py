"""ZeRO along d, AutoTP's layers along m, and DeepSpeed's pipeline engine along p."""

import math
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.pipe import p2p
from deepspeed.utils import groups
from pydantic import ValidationError
from torch import Tensor

from rljob_api.errors import ManifestError
from rljob_worker.engines.adam_state import set_learning_rate, set_updates
from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.blueprint import Blueprint, materialize
from rljob_worker.engines.deepspeed.masters import GuardedAdamW, PartitionedMasters, WholeMasters
from rljob_worker.engines.deepspeed.setup import Pipeline, configuration, join, split_tensors
from rljob_worker.engines.grid import Grid
from rljob_worker.engines.parallel import Kind, ParallelEngine
from rljob_worker.engines.stage import InTurn, Stage
from rljob_worker.engines.tensor_plan import tensor_plan
from rljob_worker.engines.work import Work
from rljob_worker.weights.pieces import Piece


class DeepSpeedEngine(ParallelEngine):
    def __init__(self, config: EngineConfig, blueprint: Blueprint, grid: Grid) -> None:
        super().__init__(config, blueprint, grid)
        scaling = self._spec.backend_options.get("fp16", {})
        if "initial_scale_power" in scaling:
            self._counter.loss_scale = 2.0 ** min(scaling["initial_scale_power"], 64)
        self._counter.growth_interval = scaling.get("loss_scale_window", self._counter.growth_interval)
        self._piped = grid.layout.pipeline > 1
        self._mpu = join(grid)
        if self._dtype == torch.float16 and not deepspeed.get_accelerator().is_fp16_supported():
            raise ManifestError(f"{blueprint.field}.dtype: DeepSpeed has no float16 on this device. Use bfloat16.")

        model = blueprint.build(self._dtype)
        self._in_turn = InTurn(Stage(model, config, grid, self._dtype), grid)
        plan = tensor_plan(blueprint.model) if grid.layout.tensor > 1 else {}
        self._split_along = split_tensors(model, plan, grid)
        self._tensors = {blueprint.aliases[name]: t for name, t in model.state_dict(keep_vars=True).items()}
        try:
            self._start(configuration(config.replica, grid, self._dtype))
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ManifestError(f"{blueprint.field}.backendOptions: DeepSpeed refuses them. {problems}") from None
        for name, tensor in self._tensors.items():
            if tensor.requires_grad and plan.get(name.rpartition(".")[0]) == "shared":
                tensor.register_hook(lambda gradient: grid.sum(gradient.clone(), "tensor"))
        self._load_starting_weights()

    def _start(self, settings: dict[str, Any]) -> None:
        stage, module = settings["zero_optimization"].get("stage", 0), self._in_turn
        # Host memory that is never written costs nothing, and stage 3 moves one tensor at a time out of it.
        materialize(module, torch.device("cpu") if stage == 3 else self._device)
        if self._piped:
            module = Pipeline(module, self._mpu, self._grid, [self._tensors[n] for n in self._tied_across_stages])
        self._activate()
        if stage == 3:
            self._partition(settings)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._adamw = GuardedAdamW(parameters, self._spec.optimizer) if self._trained else None
        mpu = None if self._piped else self._mpu
        self._engine = deepspeed.initialize(model=module, optimizer=self._adamw, config=settings, mpu=mpu)[0]
        self._masters: Any = None
        if self._adamw:
            self._masters = (PartitionedMasters if stage else WholeMasters)(self._engine, self._adamw)
            self._adamw.guard = None if stage else self._clip_whole_gradients

    def _partition(self, settings: dict[str, Any]) -> None:
        stage = self._in_turn.stage
        group = self._mpu.get_data_parallel_group()
        deepspeed.zero.Init(stage, group, config_dict_or_path=settings, dtype=self._dtype, mpu=self._mpu)
        stage.network.model._apply(lambda t: t if hasattr(t, "ds_id") else t.to(self._device))
        if self._config.head == "language" and self._packer.packs:
            # Our head reads this weight without calling its module, which is when ZeRO would gather it.
            deepspeed.zero.register_external_parameter(stage, stage.network.model.get_output_embeddings().weight)

    def _activate(self) -> None:
        """DeepSpeed keeps one layout in globals, and an actor and a critic may have two."""
        groups.mpu = self._mpu
        if self._piped:
            p2p._grid = self._mpu

    def _run(self, work: Work, loss_scale: float = 1.0) -> None:
        self._activate()
        engine, layout = self._engine, self._grid.layout
        # DeepSpeed averages over ranks and a pipeline's micro-batches, where the losses must add up.
        self._in_turn.start(work, loss_scale * layout.data * (len(work) if self._piped else 1))
        if self._piped:
            engine.set_train_batch_size(len(work) * layout.data)
            engine.reset_activation_shape()
            placeholders = repeat((torch.zeros(1), torch.zeros(1)))
            if work.trains:
                engine.train_batch(placeholders)
            else:
                engine.eval_batch(placeholders, reduce_output=None, compute_loss=False)
            return
        for _ in range(len(work)):
            loss = engine()
            if work.trains:
                engine.backward(loss)
        if work.trains:
            engine.step()

    def _update(self, work: Work, learning_rate: float) -> float:
        set_learning_rate(self._adamw, learning_rate)
        if isinstance(self._masters, PartitionedMasters):
            self._masters.set_loss_scale(self._counter.factor)
            self._run(work)
            return self._masters.last_norm()
        self._whole_norm = math.inf  # unless DeepSpeed finds no overflow, and goes on to AdamW
        self._run(work, self._counter.factor)
        return self._whole_norm

    def _clip_whole_gradients(self) -> bool:
        masters = {name: self._masters.of[self._tensors[name]] for name in self._trained_names()}
        gradients = {name: master.grad for name, master in masters.items() if master.grad is not None}
        data, tensor = self._grid.layout.data, self._grid.layout.tensor
        scaled = self._norm(gradients, lambda name: data * (1 if name in self._split_along else tensor))
        self._whole_norm = scaled / self._counter.factor
        if math.isfinite(self._whole_norm):
            torch._foreach_div_(list(gradients.values()), self._counter.factor * self._clipping(self._whole_norm))
        return math.isfinite(self._whole_norm)

    def _read(self, name: str, kind: Kind) -> Tensor:
        self._activate()
        tensor = self._tensors[name]
        if self._trained and tensor.requires_grad:
            part = self._masters.read(tensor, kind)
        else:
            with deepspeed.zero.GatheredParameters([tensor]):
                part = tensor.detach().clone()
        if name not in self._split_along:
            return part
        return torch.cat(self._grid.gather(part, "tensor"), self._split_along[name])

    def _own_pieces(self, name: str, cuts: int | None, merged: bool) -> list[Piece]:
        """From the weights that it computes with. Stage 3 has those only as flat runs, and gathers one at a time."""
        self._activate()
        tensor, along = self._tensors[name], self._split_along.get(name)
        with deepspeed.zero.GatheredParameters([tensor]):
            part = tensor.detach().clone() if hasattr(tensor, "ds_id") else tensor.detach()
        return [self._piece_along_m(name, part, along, cuts)]

    def _write(self, name: str, kind: Kind, whole: Tensor) -> None:
        self._activate()
        tensor, part = self._tensors[name], whole
        if name in self._split_along:
            part = whole.chunk(self._grid.layout.tensor, self._split_along[name])[self._grid.index("tensor")]
        if kind == "weight":
            with deepspeed.zero.GatheredParameters([tensor], modifier_rank=0):
                tensor.detach().copy_(part)
        if self._trained and tensor.requires_grad:
            self._masters.write(tensor, kind, part)

    def _publish(self) -> None:
        if self._adamw:
            set_updates(self._adamw, self._counter.updates)

    def _device_tensors(self) -> Iterable[Tensor]:
        return (getattr(tensor, "ds_tensor", tensor) for tensor in self._tensors.values())
