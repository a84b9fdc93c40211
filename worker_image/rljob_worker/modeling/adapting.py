"""Teaches a transformers model's other layers about packs: those that carry a state, and those with experts.

A layer hands its keywords only to attention, so its other parts get them by a note that holds while it runs.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor, nn

from rljob_worker.modeling.attention import ATTENTION
from rljob_worker.modeling.longrope import encode_both_ways
from rljob_worker.modeling.routing import Dictating

Forward = Callable[..., Any]
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


def our_attention(config: Any) -> dict[str, Any]:
    """The keyword that builds a model with it. A vision tower keeps its own."""
    whole = config.get_text_config() is config
    return {"attn_implementation": ATTENTION if whole else {"": ATTENTION, "text_config": ATTENTION}}


def layers_of(model: Any) -> tuple[str, nn.ModuleList]:
    """The language model's stack of layers, and its name."""
    own = set(language_part(model).modules())
    stacks = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.ModuleList) and part in own]
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack[1].parameters()), default=("", nn.ModuleList()))


def language_part(model: Any) -> Any:
    return model.get_decoder() if hasattr(model.config, "vision_config") else model.base_model


def mixers_in(module: nn.Module) -> list[Any]:
    """Recurrent layers begin with a convolution over the tokens, and nothing else in a language model has one."""
    return [part for part in module.modules() if any(isinstance(child, nn.Conv1d) for child in part.children())]


def expert_blocks_in(module: nn.Module) -> list[Any]:
    return [part for part in module.modules() if hasattr(getattr(part, "experts", None), "is_transposed")]


def adapt(model: Any) -> None:
    """Call it while the model is whole. Its forward then needs `segments`, and takes a `routing`."""
    encode_both_ways(model)
    layers = layers_of(model)[1]
    blocks = expert_blocks_in(layers)
    for layer in layers:
        given: dict[str, Any] = {}
        for mixer in (mixers := mixers_in(layer)):
            mixer.forward = partial(_mix, mixer.layer_idx, _with_cache(mixer.forward), given)
        for block in (own_blocks := expert_blocks_in(layer)):
            _watch(block, blocks.index(block), len(blocks), given)
        if mixers or own_blocks:
            layer.forward = partial(_noting, layer.forward, given)


def _noting(forward: Forward, given: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    given.update(kwargs)
    try:
        return forward(*args, **kwargs)
    finally:
        given.clear()


def _with_cache(forward: Forward) -> Forward:
    name = next(name for name in _CACHE_NAMES if name in signature(forward).parameters)
    return lambda rows, cache: forward(rows, **{name: cache})


def _mix(layer: int, mixer: Forward, given: dict[str, Any], hidden_states: Tensor, *args: Any, **unused: Any) -> Any:
    return given["segments"].recur(layer, mixer, hidden_states.squeeze(0))[None]


def _watch(block: Any, layer: int, layers: int, given: dict[str, Any]) -> None:
    experts, forward = block.experts.num_experts, block.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        if (routing := given.get("routing")) is None:
            return forward(*args, **kwargs)
        with nullcontext() if routing.dictated is None else Dictating(routing, layer, layers, experts):
            result = forward(*args, **kwargs)
        if "logits" in given:
            routing.balance(layer, given["chosen"], given["logits"])
        return result

    def note_choice(module: nn.Module, args: tuple[Any, ...]) -> None:
        if routing := given.get("routing"):
            given["chosen"] = args[1]
            routing.note(layer, args[1], experts)

    def note_logits(module: nn.Module, args: Any, outputs: Any) -> None:
        for output in outputs if isinstance(outputs, tuple) else [outputs]:  # their order differs
            if isinstance(output, Tensor) and output.is_floating_point() and output.shape[-1] == experts:
                given.setdefault("logits", output)

    block.forward = run
    block.experts.register_forward_pre_hook(note_choice)
    for router in block.children():
        if getattr(getattr(router, "weight", None), "shape", ())[:-1] == (experts,):
            router.register_forward_hook(note_logits)
