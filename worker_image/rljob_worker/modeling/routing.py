"""What happens between a router and its experts: the choice is noted, may be dictated, and may be evened out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode


class Routing:
    """For one pass over a row of tokens. The dicts are by layer with experts, so a recomputed one counts once.

    It is no dataclass, because FSDP would hand each layer a copy of that.
    """

    def __init__(
        self,
        tokens: int,  # the first so many of the row are real
        dictated: Tensor | None = None,  # [tokens, layers * choices], with -1 where the router decides
        balanced: tuple[Tensor, Tensor, int] | None = None,  # places in the row, each one's sequence, and how many
        chosen: dict[int, Tensor] | None = None,  # [tokens, choices], if they are to be kept
    ) -> None:
        self.tokens, self.dictated, self.balanced, self.chosen = tokens, dictated, balanced, chosen
        self.loads: dict[int, Tensor] = {}  # the tokens that each expert got
        self.overruled: dict[int, Tensor] = {}  # how many tokens were, and how many could have been
        self.imbalances: dict[int, Tensor] = {}  # summed over the places; 1 each, if even

    def keep(self, part: slice) -> None:
        """Narrows it to a part of the row, which may reach past the end."""
        self.tokens = len(range(self.tokens)[part])
        if self.dictated is not None:
            self.dictated = pad(self.dictated[part], (0, 0, 0, part.stop - part.start - self.tokens), value=-1)

    def note(self, layer: int, chosen: Tensor, experts: int) -> None:
        if self.chosen is not None:
            self.chosen[layer] = chosen
        else:
            real = chosen[: self.tokens].flatten()
            self.loads[layer] = real.new_zeros(experts).index_add_(0, real, torch.ones_like(real))

    def balance(self, layer: int, chosen: Tensor, logits: Tensor) -> None:
        """DeepSeek-V3's loss for each sequence. One over the batch would depend on how that is cut up."""
        if self.balanced is None:
            return
        places, sequences, count = self.balanced
        probabilities, experts = logits.flatten(0, -2).index_select(0, places).float().softmax(-1), logits.shape[-1]
        picks = torch.zeros_like(probabilities).scatter_(1, chosen[places], 1.0)
        loads = picks.new_zeros(count, experts).index_add_(0, sequences, picks)
        shares = loads / loads.sum(1, keepdim=True).clamp(min=1)
        self.imbalances[layer] = (shares[sequences] * probabilities).sum() * experts


class Dictating(TorchFunctionMode):
    """Inside it, the top-k over a layer's experts gives the dictated ones, with the scores that they have there.

    So every router goes on in its own way, and keeps its gradient.
    """

    def __init__(self, routing: Routing, layer: int, layers: int, experts: int) -> None:
        super().__init__()
        assert routing.dictated is not None
        self._routing, self._layer, self._experts = routing, layer, experts
        self._dictated = routing.dictated.unflatten(1, (layers, -1))[:, layer].long()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or result.indices.shape != self._dictated.shape:
            return result
        if args[0].shape[-1] != self._experts:
            return result
        known = self._dictated[:, :1] >= 0
        chosen = torch.where(known, self._dictated, result.indices)
        differs = (chosen.sort().values != result.indices.sort().values).any(1)
        self._routing.overruled[self._layer] = torch.stack([differs.sum(), known.sum()])
        return torch.return_types.topk((args[0].gather(1, chosen), chosen))
