"""The comparison with TRL on one GPU, in bfloat16, on a random model of 1.5B parameters. It downloads nothing.

Without a GPU it runs a tiny model on the CPU, which shows only that it works.
"""

import random
import string
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.against_trl import compare
from benchmarks.workloads import Trial, make_row
from tests.support.tiny import tiny_model

# The sizes of Qwen2.5-1.5B. The tokenizer has one token a byte.
_SIZES = {
    "layers": 28,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 151936,
    "initializer_range": 0.02,
}
_BATCH_SIZES = {"grpo": 16, "sft": 128, "dpo": 64}
_TRL_MICRO_BATCHES = {"grpo": 16, "sft": 16, "dpo": 8}
_STEPS = 5  # the first compiles and the last is profiled, so the rate is that of the three between


def main(algorithm: str) -> None:
    on_gpu = torch.cuda.is_available()
    batch_size, micro_batch = (_BATCH_SIZES[algorithm], _TRL_MICRO_BATCHES[algorithm]) if on_gpu else (1, 1)
    rows = [make_row(algorithm, *_texts(row)) for row in range(_STEPS * batch_size)]
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(Path(folder), "qwen2", max_position_embeddings=4096, **(_SIZES if on_gpu else {}))
        compare(Trial(algorithm, folder, rows, batch_size, micro_batch, on_gpu=on_gpu, profiled=True))


def _texts(seed: int) -> list[str]:
    draw = random.Random(seed)
    return ["".join(draw.choices(string.ascii_letters, k=draw.randint(60, 300))) for _ in range(3)]


if __name__ == "__main__":
    main(sys.argv[1])
