"""A model's config with all that is large made small, and all that only long inputs reach brought near."""

import copy
import re
from typing import Any

VOCABULARY = 64
_HEADS = 4
_FEWEST_LAYERS = 4
# By the name of a setting: the most that it may be.
_LIMITS = {
    r"intermediate|ffn_(hidden_)?(dim|size)|n_inner|d_ff|lora_rank": 8,
    r"^vocab_size": VOCABULARY,
    r"(pad|bos|eos|image)_token_(id|index)": VOCABULARY - 1,
    r"sliding_window$|window_size$|attention_chunk_size|floor_scale|index_topk": 5,
    r"linear_num_key_heads": _HEADS // 2,
    r"linear_num_(value_)?heads": _HEADS,
    r"^(mamba_)?chunk_size$|d_state$|ssm_state_size|linear_head_dim": 8,
}
_WITH_WIDTH = ("mamba_n_heads", "mamba_d_ssm")  # must stay in proportion to it


def miniature(config: Any, all_layers: bool = False) -> Any:
    """Its heads keep their width. It has a layer of every kind that the config lists."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    width, heads = text.hidden_size, text.num_attention_heads
    if heads > _HEADS:
        grouped = (getattr(text, "num_key_value_heads", None) or heads) < heads
        text.hidden_size, text.num_attention_heads = width // heads * _HEADS, _HEADS
        if getattr(text, "num_key_value_heads", None):
            text.num_key_value_heads = _HEADS // 2 if grouped else _HEADS
    for name in _WITH_WIDTH:
        if getattr(text, name, None):
            setattr(text, name, getattr(text, name) * text.hidden_size // width)
    if not all_layers:
        _keep_first_layers(text)
    _limit(text)
    rope = getattr(text, "rope_parameters", None) or {}
    if "original_max_position_embeddings" in rope and rope.get("rope_type") != "longrope":
        rope["original_max_position_embeddings"] = 8
    if text is not config:
        _limit(config)
        _shrink_tower(getattr(config, "vision_config", None), width, text.hidden_size)
    return config


def _keep_first_layers(text: Any) -> None:
    layers = text.num_hidden_layers
    lists = {name: value for name, value in vars(text).items() if isinstance(value, list) and len(value) == layers}
    lists = {name: value for name, value in lists.items() if "token" not in name and name != "architectures"}
    firsts = [value.index(kind) for value in lists.values() for kind in value]
    kept = min(layers, max(_FEWEST_LAYERS - 1, getattr(text, "first_k_dense_replace", 0), *firsts) + 1)
    for name, value in lists.items():
        setattr(text, name, value[:kept])
    if kept < layers:
        text.num_hidden_layers = kept


def _limit(config: Any) -> None:
    for name, value in list(vars(config).items()):
        for pattern, most in _LIMITS.items():
            if re.search(pattern, name) and type(value) is int:
                setattr(config, name, min(value, most))


def _shrink_tower(vision: Any, old_width: int, new_width: int) -> None:
    """Only what it hands to the language model matters."""
    if vision is None:
        return
    for name, value in list(vars(vision).items()):
        if name in ("num_hidden_layers", "depth"):
            setattr(vision, name, 2)
        elif name == "deepstack_visual_indexes":
            setattr(vision, name, [0] * bool(value))
        elif name == "out_hidden_size" or (name == "hidden_size" and hasattr(vision, "embed_dim")):
            setattr(vision, name, new_width if value == old_width else value)
        elif name in ("hidden_size", "embed_dim"):
            setattr(vision, name, 16)
        elif name in ("num_attention_heads", "num_heads"):
            setattr(vision, name, 1)
        elif name == "intermediate_size":
            setattr(vision, name, 8)
