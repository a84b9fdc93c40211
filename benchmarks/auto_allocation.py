"""Every layout of four processes on this machine, beside the one that `allocation: auto` picks."""

import itertools
import json
import os
import random
import string
import tempfile
from pathlib import Path
from typing import Any

from rljob_api.allocation import Layout
from rljob_api.auto.costs import step_seconds
from rljob_api.dimensions import Dimensions
from rljob_api.hardware import cpu
from rljob_api.plan import make_plan
from rljob_api.validation import parse_spec
from rljob_worker.runtime.machine import free_memory, usable_cpus
from tests.support.jobs import run_job, write_rows
from tests.support.tiny import tiny_model

PROCESSES, ROWS, ROW_TOKENS = 4, 16, 128
WITHIN = 1.15
# Every way to split it divides its sizes. SmolLM2's nine heads and thirty layers would leave two layouts to compare.
SIZES = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
LAYOUTS = [
    str(layout) for sizes in itertools.product((4, 2, 1), repeat=4) if (layout := Layout(*sizes)).devices == PROCESSES
]


def main(layers: int = 8, steps: int = 4) -> None:
    os.environ.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spec = _write_job(folder, layers, steps)
        sizes = Dimensions.read(json.loads((folder / "model/config.json").read_text()))
        assert sizes
        picked = run_job(spec | {"allocation": "auto", "devices": PROCESSES}, folder, "auto")
        choice = picked.status.choice
        print(f"SFT of {sizes.parameters / 1e6:.0f}M weights on {ROWS} rows a step. auto picks {choice}.")
        print(f"{'layout':<10} {'estimate':>9} {'measured':>9}   (seconds; the quickest step after the first)")
        measured = {}
        for layout in LAYOUTS:
            written = spec | {"allocation": layout, "maxTokensPerMicroBatch": choice.max_tokens_per_micro_batch}
            result = picked if layout == choice.allocation else run_job(written, folder, layout)
            measured[layout] = min(line["step_seconds"] for line in result.metrics[1:])
            print(f"{layout:<10} {_estimate(written, sizes):>9.2f} {measured[layout]:>9.2f}", flush=True)
    fastest = min(measured, key=measured.__getitem__)
    ratio = measured[choice.allocation] / measured[fastest]
    print(
        f"{choice.allocation} takes {ratio:.2f} times as long as the fastest, {fastest}. The aim is {WITHIN} at most."
    )


def _write_job(folder: Path, layers: int, steps: int) -> dict[str, Any]:
    tiny_model(folder / "model", layers=layers, head_dim=64, **SIZES)
    draw = random.Random(0)

    def text(length: int) -> str:
        return "".join(draw.choices(string.ascii_letters, k=length))

    # A letter is a token. Rows differ in length, as real ones do.
    rows = [{"prompt": text(16), "completion": text(draw.randint(80, ROW_TOKENS - 18))} for _ in range(ROWS)]
    write_rows(folder / "rows.jsonl", rows)
    return {
        "algorithm": {"name": "sft"},
        "accelerator": "cpu",
        "models": {"actor": {"path": "./model"}},
        "data": {"train": [{"path": "rows.jsonl"}], "maxTokens": ROW_TOKENS, "applyChatTemplate": False},
        "batchSize": ROWS,
        "steps": steps,
    }


def _estimate(written: dict[str, Any], sizes: Dimensions) -> float:
    spec, hardware = parse_spec(written), cpu(usable_cpus(), free_memory() // PROCESSES)
    return sum(step_seconds(spec, make_plan(spec), {"actor": sizes}, hardware).values())


if __name__ == "__main__":
    main()
