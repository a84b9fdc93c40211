"""Autoscaling against the best fixed fleet, in simulation. Nothing is timed, so every machine prints the same."""

import statistics
import sys

from tests.support.fleet_simulation.job import Job, best_fixed
from tests.support.fleet_simulation.workloads import drawn


def main(seeds: range = range(24)) -> None:
    ratios = []
    print("seed  staleness  best fixed  device-hours a step  autoscaled  ratio  servers")
    for seed in seeds:
        workload = drawn(seed)
        (servers, fixed), job = best_fixed(workload), Job(workload).run()
        ratios.append(job.device_seconds / fixed)
        sizes = [workload.first_servers, *(size for _, size, reason in job.decisions if reason.startswith("Scaled"))]
        hours = [seconds / workload.steps / 3600 for seconds in (fixed, job.device_seconds)]
        row = f"{seed:4}  {workload.staleness:9}  {servers:10}  {hours[0]:19.3f}  {hours[1]:10.3f}  {ratios[-1]:5.3f} "
        print(row, *sizes, flush=True)
    print(f"ratio: least {min(ratios):.3f}, mean {statistics.fmean(ratios):.3f}, most {max(ratios):.3f}")


if __name__ == "__main__":
    main(range(*map(int, sys.argv[1:] or [24])))
