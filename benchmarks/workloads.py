"""What both sides of a comparison run. On a CPU it is in float32."""

import json
import os
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageDraw

LEARNING_RATE = 1e-6
SAMPLES_PER_PROMPT = 8
LORA = {"rank": 16, "alpha": 32, "targetModules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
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
    max_new_tokens: int = 256
    lora: bool = False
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


def experts_trial(steps: int) -> Trial:
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    return replace(gsm8k_trial("grpo", steps), model=model, max_new_tokens=128, lora=True, trl_micro_batch=4)


def images_trial(steps: int, folder: Path) -> Trial:
    """It draws its pictures into the folder. They are so wide that the processor makes five tiles of each."""
    rows = []
    for index in range(steps):
        chance, picture = random.Random(index), PIL.Image.new("RGB", (512, 128), "white")
        for left in range(16, 512, 128):
            colour = chance.choice(["red", "green", "blue", "orange"])
            PIL.ImageDraw.Draw(picture).regular_polygon((left + 48, 64, 48), chance.randint(3, 6), fill=colour)
        picture.save(path := folder / f"{index}.png")
        rows.append(make_row("grpo", "Describe each shape in this picture.", "") | {"image": str(path)})
    return Trial("grpo", "HuggingFaceTB/SmolVLM-256M-Instruct", rows, 1, trl_micro_batch=1, max_new_tokens=64)


def make_row(algorithm: str, question: str, answer: str, wrong_answer: str = "") -> Row:
    replies = {"grpo": {}, "sft": {"completion": answer}, "dpo": {"chosen": answer, "rejected": wrong_answer}}
    row = {column: [{"role": "assistant", "content": text}] for column, text in replies[algorithm].items()}
    return {"prompt": [{"role": "user", "content": question}], **row}


def distinct_share(completion_ids: list[list[int]], **unused: Any) -> list[float]:
    """A reward that differs within every group, so that every group is trained on."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]
