"""What both sides of a comparison run. On a CPU it is SmolLM2 on GSM8K, in float32."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LEARNING_RATE = 1e-6
SAMPLES_PER_PROMPT = 8
MAX_NEW_TOKENS = 256
UNITS = {"grpo": "completion tokens", "sft": "tokens", "dpo": "pairs"}

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BATCH_SIZES = {"grpo": 4, "sft": 16, "dpo": 8}
# The micro-batch sizes at which TRL is fastest on two cores. They also give it its lowest peak memory.
_TRL_MICRO_BATCHES = {"grpo": 2, "sft": 1, "dpo": 1}

Row = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    algorithm: str
    model: str
    rows: list[Row]
    batch_size: int
    trl_micro_batch: int
    on_gpu: bool = False
    profiled: bool = False  # the last step is traced, and neither it nor the first is timed

    @property
    def steps(self) -> int:
        return len(self.rows) // self.batch_size


def gsm8k_trial(algorithm: str, steps: int, scale: int = 1) -> Trial:
    folder = Path(os.environ.get("GSM8K_DIR") or Path(__file__).parents[2] / "shared/data/gsm8k")
    path = folder / ("model_solutions.jsonl" if algorithm == "dpo" else "train.jsonl")
    if not path.exists():
        raise SystemExit(f"{path} is missing. Set GSM8K_DIR; docs/performance.md says where to get the files.")
    problems = [json.loads(line) for line in path.read_text().splitlines()]
    if algorithm == "dpo":
        wrong = [problem for problem in problems if not problem["6b_finetuning"]["is_correct"]]
        rows = [make_row("dpo", p["question"], p["ground_truth"], p["6b_finetuning"]["solution"]) for p in wrong]
    else:
        rows = [make_row(algorithm, problem["question"], problem["answer"]) for problem in problems]
    batch_size = scale * _BATCH_SIZES[algorithm]
    return Trial(algorithm, _MODEL, rows[: steps * batch_size], batch_size, _TRL_MICRO_BATCHES[algorithm])


def make_row(algorithm: str, question: str, answer: str, wrong_answer: str = "") -> Row:
    replies = {"grpo": {}, "sft": {"completion": answer}, "dpo": {"chosen": answer, "rejected": wrong_answer}}
    row = {column: [{"role": "assistant", "content": text}] for column, text in replies[algorithm].items()}
    return {"prompt": [{"role": "user", "content": question}], **row}


def distinct_share(completion_ids: list[list[int]], **unused: Any) -> list[float]:
    """A reward that differs within every group, so that every group is trained on."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]
