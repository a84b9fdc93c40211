"""Peak memory of reading, tokenizing and batching a dataset, at two sizes. Run: python -m benchmarks.data_memory"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.process_memory import MIB, resident_bytes

TOKENIZER = "distilbert/distilgpt2"
BATCHES = 1000


def peak_mebibytes(rows: int) -> float:
    """Does what a trainer does with its data, and gives this process's peak resident memory."""
    from transformers import AutoTokenizer

    from rljob_api.validation import parse_spec
    from rljob_worker.data.dataset import CACHE_VARIABLE
    from rljob_worker.data.loading import load_data
    from rljob_worker.data.schedule import Schedule

    with tempfile.TemporaryDirectory() as folder:
        os.environ[CACHE_VARIABLE] = folder
        path = Path(folder, "rows.jsonl")
        with path.open("w") as file:
            for n in range(rows):
                print(json.dumps({"question": f"What is {n} plus 7?", "answer": f"#### {n + 7}"}), file=file)
        sections = {"algorithm": {"name": "sft"}, "models": {"actor": {"path": TOKENIZER}}, "batchSize": 64}
        spec = parse_spec(sections | {"data": {"train": [{"path": str(path)}]}})
        data = load_data(spec, AutoTokenizer.from_pretrained(TOKENIZER), 1024)
        if len(data.train) != rows:
            raise RuntimeError(f"{len(data.train)} of {rows} rows were loaded")
        schedule = Schedule(data.train, spec)
        for number in range(BATCHES):
            schedule.batch(number)
    return resident_bytes("VmHWM") / MIB


def main(small: int = 10_000, large: int = 1_000_000) -> None:
    peaks = []
    for rows in (small, large):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            peaks.append(fresh_process.submit(peak_mebibytes, rows).result())
        print(f"{rows:>9,} rows: peak memory {peaks[-1]:.1f} MiB", flush=True)
    print(f"ratio: {peaks[1] / peaks[0]:.3f} for {large / small:g} times the rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=10_000)
    parser.add_argument("--large", type=int, default=1_000_000)
    main(**vars(parser.parse_args()))
