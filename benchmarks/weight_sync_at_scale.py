"""What the rates that `weight_sync` measures would mean for large models. A calculation."""

import math
from dataclasses import dataclass

from rljob_api.plan import make_plan
from rljob_worker.rollouts.fleet.members import FAN_OUT
from tests.support.servers.running import server_spec

POD_RATE = 2.5e9  # bytes a second: of each pod's network, disk and checksums
CORES_PER_GPU = 4
MODELS = {"7B": (14e9, "vllm.d32+d32"), "70B": (140e9, "vllm.d48m8+d16m8")}


@dataclass(frozen=True)
class Rates:
    changed: float  # the share of the weights
    size: float  # of the difference, as a share of the whole
    # In bytes of the model a second, on one core:
    comparing: float
    patching: float
    loading: float


def print_table(rates: Rates) -> None:
    print(
        f"\nWith {rates.changed:.1%} changed, a difference is {rates.size:.2%} of the whole. One core compares "
        f"{rates.comparing / 1e9:.2f}, patches {rates.patching / 1e9:.2f} and loads {rates.loading / 1e9:.2f} GB "
        "of the model a second.\n\n"
        "| model | allocation | sent as | size | writing | pulling | patching | in all | pause |\n"
        f"|{' --- |' * 9}"
    )
    for name, (whole, allocation) in MODELS.items():
        plan = make_plan(server_spec(allocation))
        assert plan.generation
        servers, each, ranks = (
            plan.generation.layout.data,
            plan.generation.devices_each,
            plan.replicas[0].layout.devices,
        )
        rounds = math.ceil(math.log(servers / FAN_OUT, FAN_OUT + 1)) + 1  # they reach 2, 6, 18, 54 ... servers
        comparing = whole / (rates.comparing * CORES_PER_GPU * ranks)
        patching = whole / (rates.patching * CORES_PER_GPU * each)
        for kind, size, compares, patches in (
            ("whole", whole, 0.0, 0.0),
            ("difference", whole * rates.size, comparing, patching),
        ):
            stages = [compares + size / POD_RATE, rounds * FAN_OUT * size / POD_RATE, patches]
            times = " | ".join(f"{seconds:.1f} s" for seconds in (*stages, sum(stages), whole / each / rates.loading))
            print(f"| {name} | `{allocation}` | {kind} | {size / 1e9:.3g} GB | {times} |")
