"""TRL's side of a comparison: `python -m benchmarks.trl_side WORKLOAD FOLDER STEPS`.

It reads FOLDER/rows.jsonl and writes FOLDER/trl.jsonl, with the keys of our metrics.jsonl.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks import workloads

# The micro-batch sizes at which TRL was fastest on two cores. They also give it its lowest peak memory.
MICRO_BATCH = {"grpo": 2, "sft": 1, "dpo": 1}


class StepLog(transformers.TrainerCallback):
    def __init__(self, sequences: int) -> None:
        self.lines: list[dict[str, float]] = []
        self._sequences, self._tokens_before, self._start, self._seconds = sequences, 0.0, 0.0, 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._seconds = time.perf_counter() - self._start

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            tokens, self._tokens_before = logs["num_tokens"] - self._tokens_before, logs["num_tokens"]
            completion_tokens = logs.get("completions/mean_length", 0) * self._sequences
            self.lines.append({"step_seconds": self._seconds, "tokens": tokens, "completion_tokens": completion_tokens})


def main(name: str, folder: Path, steps: int) -> None:
    sequences = workloads.WORKLOADS[name].batch_size * (workloads.SAMPLES_PER_PROMPT if name == "grpo" else 1)
    settings = {
        "output_dir": str(folder / "trl"),
        "max_steps": steps,
        "per_device_train_batch_size": MICRO_BATCH[name],
        "gradient_accumulation_steps": sequences // MICRO_BATCH[name],
        "learning_rate": workloads.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "model_init_kwargs": {"dtype": torch.float32},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    log = StepLog(sequences)
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    parts = {"model": workloads.MODEL, "train_dataset": datasets.Dataset.from_list(rows), "callbacks": [log]}
    if name == "grpo":
        config = trl.GRPOConfig(
            num_generations=workloads.SAMPLES_PER_PROMPT,
            max_completion_length=workloads.MAX_NEW_TOKENS,
            shuffle_dataset=False,
            beta=0.0,
            **settings,
        )
        trl.GRPOTrainer(reward_funcs=workloads.distinct_share, args=config, **parts).train()
    elif name == "sft":
        trl.SFTTrainer(args=trl.SFTConfig(**settings), **parts).train()
    else:
        trl.DPOTrainer(args=trl.DPOConfig(**settings), **parts).train()
    (folder / "trl.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in log.lines))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
