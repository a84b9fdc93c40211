"""AdamW on each rank's own shards, so that sharded and whole weights go through one fused kernel."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from rljob_api.spec.models import OptimizerSpec
from rljob_worker.engines.parallel import Kind


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class AdamW:
    """A parameter of lower precision gets a float32 master copy, and its gradient adds up in float32."""

    def __init__(self, parameters: dict[str, Tensor], spec: OptimizerSpec, fused: bool) -> None:
        self.parameters, self._spec, self._fused = parameters, spec, fused
        masters = {name: p if p.dtype == torch.float32 else p.detach().float() for name, p in parameters.items()}
        self.tensors: dict[Kind, dict[str, Tensor]] = {
            "weight": masters,
            "exp_avg": {name: torch.zeros_like(master) for name, master in masters.items()},
            "exp_avg_sq": {name: torch.zeros_like(master) for name, master in masters.items()},
        }
        for parameter in parameters.values():
            parameter.grad_dtype = torch.float32

    def take_gradients(self) -> dict[str, Tensor]:
        gradients = {
            name: torch.zeros_like(local(self.tensors["weight"][name])) if p.grad is None else local(p.grad)
            for name, p in self.parameters.items()
        }
        self.drop_gradients()
        return {name: gradient.contiguous() for name, gradient in gradients.items()}

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor], divisor: float, learning_rate: float, updates: int) -> None:
        """`updates` is the number made before this one."""
        for decays in (True, False):
            names = [name for name, grad in gradients.items() if grad.numel() and (grad.dim() > 1) == decays]
            if not names:
                continue
            weights, averages, squares = ([local(kind[name]) for name in names] for kind in self.tensors.values())
            device = weights[0].device
            adamw(
                weights,
                [gradients[name] if self._fused else gradients[name].div_(divisor) for name in names],
                averages,
                squares,
                max_exp_avg_sqs=[],
                state_steps=list(torch.full((len(names),), float(updates), device=device if self._fused else "cpu")),
                foreach=False,
                fused=self._fused,
                grad_scale=torch.tensor(divisor, device=device) if self._fused and divisor != 1 else None,
                amsgrad=False,
                beta1=self._spec.beta1,
                beta2=self._spec.beta2,
                lr=learning_rate,
                weight_decay=self._spec.weight_decay if decays else 0.0,
                eps=self._spec.epsilon,
                maximize=False,
            )
        self.copy_masters()

    def copy_masters(self) -> None:
        for name, master in self.tensors["weight"].items():
            if master is not self.parameters[name]:
                local(self.parameters[name]).copy_(local(master))
