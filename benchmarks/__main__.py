"""Runs the named benchmarks, or all of them."""

import argparse
import importlib
from pathlib import Path

from benchmarks import against_trl
from benchmarks.workloads import DEFAULT_GSM8K, WORKLOADS

OTHERS = ("asynchrony", "rank_memory", "data_memory")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join((*WORKLOADS, *OTHERS)))
    parser.add_argument("--steps", type=int, default=3, help="steps that each side of a comparison with TRL takes")
    parser.add_argument("--gsm8k", type=Path, default=DEFAULT_GSM8K, help="the folder with GSM8K's files")
    arguments = parser.parse_args()
    for name in set(arguments.names) - {*WORKLOADS, *OTHERS}:
        parser.error(f"there is no benchmark {name}")
    for name in arguments.names or (*WORKLOADS, *OTHERS):
        print(f"\n== {name}", flush=True)
        if name in WORKLOADS:
            against_trl.compare(WORKLOADS[name], arguments.gsm8k, arguments.steps)
        else:
            importlib.import_module(f"benchmarks.{name}").main()


if __name__ == "__main__":
    main()
