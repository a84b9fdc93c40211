"""The comparison with TRL on one GPU, in bfloat16, on a random model of 1.5B parameters. It downloads nothing."""

import random
import statistics
import string
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.against_trl import compare, sizes_of
from benchmarks.runs import Measurement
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
    "max_position_embeddings": 4096,
    "initializer_range": 0.02,
}
_BATCH_SIZES = {"grpo": 16, "sft": 128, "dpo": 64}
_TRL_MICRO_BATCHES = {"grpo": 16, "sft": 16, "dpo": 8}


def main(steps: int) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    peak = _matrix_product_rate()
    print(f"{torch.cuda.get_device_name()}: {peak / 1e12:.0f} TFLOP/s in a large bfloat16 matrix product")
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(Path(folder), "qwen2", **_SIZES)
        for algorithm, batch_size in _BATCH_SIZES.items():
            rows = [make_row(algorithm, *_texts(row)) for row in range(steps * batch_size)]
            trial = Trial(algorithm, folder, rows, batch_size, _TRL_MICRO_BATCHES[algorithm], on_gpu=True)
            ours, theirs = (_flops_per_second(trial, run) / peak for run in compare(trial))
            print(f"Model FLOPs utilisation, against that product: RLJob {ours:.0%}, TRL {theirs:.0%}\n")


def _texts(seed: int) -> list[str]:
    draw = random.Random(seed)
    return ["".join(draw.choices(string.ascii_letters, k=draw.randint(60, 300))) for _ in range(3)]


def _flops_per_second(trial: Trial, run: Measurement) -> float:
    """Two operations for each parameter and token in a forward pass, and four in a backward pass."""
    parameters, per_token = sizes_of(trial).parameters, 8 if trial.algorithm == "dpo" else 6
    return statistics.median(
        parameters * (per_token * step["tokens"] + 2 * step.get("completion_tokens", 0)) / step["step_seconds"]
        for step in run.steps
    )


def _matrix_product_rate(size: int = 8192, repeats: int = 20) -> float:
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device="cuda")
    for _ in range(2):  # the first round warms up
        start = time.perf_counter()
        for _ in range(repeats):
            torch.mm(matrix, matrix)
        torch.cuda.synchronize()
    return 2 * size**3 * repeats / (time.perf_counter() - start)
