"""The workloads that both sides of a comparison run: SmolLM2 on GSM8K, in float32."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
SAMPLES_PER_PROMPT = 8
MAX_NEW_TOKENS = 256
DEFAULT_GSM8K = Path(__file__).parents[2] / "shared/data/gsm8k"

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    unit: str
    file: str
    convert: Callable[[Row], Row | None]

    def rows(self, gsm8k: Path) -> Iterator[Row]:
        path = gsm8k / self.file
        if not path.exists():
            raise SystemExit(
                f"{path} is missing. docs/performance.md says where to get it; name its folder in --gsm8k."
            )
        return filter(None, (self.convert(json.loads(line)) for line in path.read_text().splitlines()))


def distinct_share(completion_ids: list[list[int]], **unused: Any) -> list[float]:
    """A reward that differs within every group, so that every group is trained on."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def _prompt(row: Row) -> Row:
    return {"prompt": [{"role": "user", "content": row["question"]}]}


def _reply(text: str) -> list[Row]:
    return [{"role": "assistant", "content": text}]


def _answered(row: Row) -> Row:
    return _prompt(row) | {"completion": _reply(row["answer"])}


def _pair(row: Row) -> Row | None:
    attempt = row["6b_finetuning"]
    if attempt["is_correct"]:
        return None
    return _prompt(row) | {"chosen": _reply(row["ground_truth"]), "rejected": _reply(attempt["solution"])}


WORKLOADS = {
    "grpo": Workload("grpo", 4, "completion tokens", "train.jsonl", _prompt),
    "sft": Workload("sft", 16, "tokens", "train.jsonl", _answered),
    "dpo": Workload("dpo", 8, "pairs", "model_solutions.jsonl", _pair),
}
