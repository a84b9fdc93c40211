"""TRL's side of a comparison. It reads trial.json and writes output/metrics.jsonl, with our keys."""

import json
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks import workloads


class StepLog(transformers.TrainerCallback):
    def __init__(self, sequences: int) -> None:
        self.lines: list[dict[str, float]] = []
        self._sequences, self._tokens_before, self._start, self._seconds = sequences, 0.0, 0.0, 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._seconds = time.perf_counter() - self._start

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            tokens, self._tokens_before = logs["num_tokens"] - self._tokens_before, logs["num_tokens"]
            completion_tokens = logs.get("completions/mean_length", 0) * self._sequences
            self.lines.append({"step_seconds": self._seconds, "tokens": tokens, "completion_tokens": completion_tokens})


def main(trial: workloads.Trial) -> None:
    name = trial.algorithm
    sequences = trial.batch_size * (workloads.SAMPLES_PER_PROMPT if name == "grpo" else 1)
    settings = {
        "output_dir": "output",
        "max_steps": trial.steps,
        "per_device_train_batch_size": trial.trl_micro_batch,
        "gradient_accumulation_steps": sequences // trial.trl_micro_batch,
        "learning_rate": workloads.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "model_init_kwargs": {"dtype": torch.float32},
        "use_cpu": not trial.on_gpu,
        "bf16": trial.on_gpu,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    log = StepLog(sequences)
    rows = datasets.Dataset.from_list(trial.rows)
    if "image" in rows.column_names:
        rows = rows.cast_column("image", datasets.Image())
    parts = {"model": trial.model, "train_dataset": rows, "callbacks": [log]}
    if trial.lora:
        rank, alpha, targets = workloads.LORA.values()
        parts["peft_config"] = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
    if name == "grpo":
        config = trl.GRPOConfig(
            num_generations=workloads.SAMPLES_PER_PROMPT,
            max_completion_length=trial.max_new_tokens,
            shuffle_dataset=False,
            beta=0.0,
            **settings,
        )
        trl.GRPOTrainer(reward_funcs=workloads.distinct_share, args=config, **parts).train()
    elif name == "sft":
        trl.SFTTrainer(args=trl.SFTConfig(**settings), **parts).train()
    else:
        trl.DPOTrainer(args=trl.DPOConfig(**settings), **parts).train()
    if trial.on_gpu:
        log.lines[-1]["memory/peak_device_bytes"] = torch.cuda.max_memory_allocated()
    Path("output/metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in log.lines))


if __name__ == "__main__":
    main(workloads.Trial(**json.loads(Path("trial.json").read_text())))
