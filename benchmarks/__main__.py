"""Runs the named benchmarks, or all. `make gpu` runs those for a GPU."""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks import against_trl
from benchmarks.workloads import UNITS, experts_trial, gsm8k_trial, images_trial

_ON_CPU = (
    *UNITS,
    "moe",
    "images",
    "tenfold",
    "agent",
    "asynchrony",
    "autoscale",
    "auto_allocation",
    "operator_scale",
    "rank_memory",
    "data_memory",
    "data_path",
    "start_up",
    "weight_sync",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(_ON_CPU))
    parser.add_argument("--steps", type=int, default=3, help="steps that each side of a comparison with TRL takes")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(_ON_CPU):
        parser.error(f"there is no benchmark {name}")
    for name in arguments.names or _ON_CPU:
        print(f"\n== {name}", flush=True)
        if name in UNITS:
            against_trl.compare(gsm8k_trial(name, arguments.steps))
        elif name == "moe":
            against_trl.compare(experts_trial(arguments.steps))
        elif name == "images":
            with tempfile.TemporaryDirectory() as folder:
                against_trl.compare(images_trial(arguments.steps, Path(folder)))
        elif name == "tenfold":
            against_trl.tenfold()
        else:
            importlib.import_module(f"benchmarks.{name}").main()


if __name__ == "__main__":
    main()
