"""With `allocation: auto`, the first trainer only looks at its device and the models' configs, and chooses."""

import logging
from contextlib import closing

import torch

from rljob_api.auto.choice import Choice
from rljob_api.auto.search import find_options
from rljob_api.hardware import Hardware, cpu, find_gpu, other_gpu
from rljob_api.plan import make_plan
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_worker.output.folder import OutputFolder
from rljob_worker.replicas.models import config_of
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.runtime import machine
from rljob_worker.runtime.devices import gpu_bytes
from rljob_worker.runtime.outages import waiting_out_outages
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.training.throughput import peak_operations

log = logging.getLogger(__name__)


def choose_allocation(assignment: Assignment, spec: RLJobSpec, ranks: Ranks, reporter: Reporter) -> Choice:
    with waiting_out_outages(reporter), closing(OutputFolder(assignment, spec, ranks, reporter)) as output:
        sources = ModelSources(assignment, spec, output, ranks, reporter)
        configs = {replica.name: config_of(replica, sources) for replica in make_plan(spec).replicas}
    reporter.progress("choosing the allocation")
    best, *others = find_options(spec, configs, _hardware(assignment, spec.devices or 1, ranks.device))
    for option in others[:3]:
        log.info("Not %s: %s.", option.choice, option.why_slower_than(best))
    return best.choice


def _hardware(assignment: Assignment, devices: int, device: torch.device) -> Hardware:
    if memory := gpu_bytes(device):
        name = torch.cuda.get_device_name(device)
        return (find_gpu(name) or other_gpu(name, memory, peak_operations(device))).with_memory(memory)
    if assignment.threads:  # a pod that asks for CPUs for each device, as every later one will
        return cpu(assignment.threads * devices, machine.free_memory())
    return cpu(machine.usable_cpus(), machine.free_memory() // devices)
