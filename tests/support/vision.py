"""Tiny random vision-language models of real architectures, with their processors, and pictures for them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from rljob_worker.core.records import Image, Tokens
from rljob_worker.modeling.processor import load_processor, open_image

ARCHITECTURES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "llava")
BOS, EOS = 0, 1

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
    "initializer_range": 0.1,
}
_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def tiny_vision_model(folder, architecture="idefics3", seed=0, **text_config):
    """Saves the model with its processor and chat template, and returns the folder. One token a byte.

    An image takes 4 placeholders with gemma3 and 16 with llava. With the others that depends on its size.
    """
    folder = Path(folder)
    family = _qwen if architecture.startswith("qwen") else globals()[f"_{architecture}"]
    tokenizer, written, settings, image_settings, processor_settings = family(architecture)
    settings["text_config"] = _TEXT | {"vocab_size": len(tokenizer)} | settings.get("text_config", {}) | text_config
    config = transformers.AutoConfig.for_model(architecture, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for weight in model.parameters():  # some start at 0, which would hide the images
            weight.data += 0.05 * torch.randn(weight.shape)
    model.save_pretrained(folder)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", written)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(_COLOURS | image_settings))
    (folder / "processor_config.json").write_text(json.dumps(processor_settings))
    return folder


def _tokenizer(marks, **named):
    specials = ["<s>", "</s>", "<|turn|>", *marks]
    specials += [f"<|spare{n}|>" for n in range(-len(specials) % 8)]
    vocabulary = {token: index for index, token in enumerate([*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", extra_special_tokens=named
    )


def _idefics3(_):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles])
    settings = {
        "text_config": {"model_type": "llama"},
        "vision_config": _TOWER,
        "scale_factor": 2,
        "image_token_id": 3,
        "pad_token_id": EOS,
    }
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 16},
    }
    return tokenizer, "<image>", settings, images, {"processor_class": "Idefics3Processor", "image_seq_len": 4}


def _qwen(architecture):
    tokenizer = _tokenizer(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    tower |= {"patch_size": 4, "initializer_range": 0.1}
    text = {"rope_parameters": rope}
    if architecture == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        tower |= {"num_position_embeddings": 16}
        rope |= {"mrope_interleaved": True}
    if architecture == "qwen3_vl":
        tower |= {"deepstack_visual_indexes": [0]}
    if architecture == "qwen3_5":
        rope |= {"partial_rotary_factor": 0.5}
        text |= {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    marks = {"image_token_id": 3, "video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
    images = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 64, "longest_edge": 1024},
        "patch_size": 4,
    }
    name = "Qwen2_5_VLProcessor" if architecture == "qwen2_5_vl" else "Qwen3VLProcessor"
    settings = {"text_config": text, "vision_config": tower, **marks}
    return tokenizer, "<|vision_start|><|image_pad|><|vision_end|>", settings, images, {"processor_class": name}


def _gemma3(_):
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    text = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8}
    marks = {"image_token_index": 3, "boi_token_index": 4, "eoi_token_index": 5}
    settings = {"text_config": text, "vision_config": _TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 4}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    return _tokenizer(named.values(), **named), "<start_of_image>", settings | marks, images, processor


def _llava(_):
    settings = {
        "text_config": {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model", "num_hidden_layers": 2},
        "image_token_index": 3,
        "image_seq_length": 16,
    }
    images = {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 16},
        "crop_size": {"height": 16, "width": 16},
    }
    processor = {
        "processor_class": "LlavaProcessor",
        "patch_size": 4,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    return _tokenizer(["<image>"]), "<image>\n", settings, images, processor


def picture(width=24, height=16, seed=0, format="PNG"):
    """Noise, as an image file."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return Image(file.getvalue())


def as_url(image):
    return f"data:image/png;base64,{base64.b64encode(image.data).decode()}"


def plain_vision_model(folder):
    """The model as transformers runs it, for tests to compare with."""
    kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()


def plain_inputs(folder, images, question, answer=None):
    """What the processor itself makes of a user's turn with the images before the question, and of the answer."""
    parts = [*({"type": "image", "image": open_image(image)} for image in images), {"type": "text", "text": question}]
    messages = [{"role": "user", "content": parts}]
    if answer is not None:
        messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return load_processor(Path(folder)).apply_chat_template(messages, add_generation_prompt=answer is None, **options)


def shown(folder, images, question, completion=()):
    """A prompt with images, followed by these token ids with a loss."""
    prompt = plain_inputs(folder, images, question)["input_ids"][0].tolist()
    return Tokens([*prompt, *completion], [False] * len(prompt) + [True] * len(completion), tuple(images))
