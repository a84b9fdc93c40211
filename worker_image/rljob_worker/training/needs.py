"""Only a worker learns how large the models are. If the pods requested too little for them, it says how much."""

import os

from rljob_api.dimensions import Dimensions
from rljob_api.needs import estimated_needs
from rljob_api.plan import Plan
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_api.spec.models import ModelSource
from rljob_worker.replicas.models import config_of
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.runtime.devices import gpu_bytes
from rljob_worker.runtime.hub import is_on_hub
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Outgrown


def check_needs(assignment: Assignment, spec: RLJobSpec, plan: Plan, sources: ModelSources, ranks: Ranks) -> None:
    """A collective."""
    if not assignment.requested:
        return
    sizes, downloads = {}, {}
    for replica in plan.replicas:
        config, model = config_of(replica, sources), replica.model
        if (found := Dimensions.read(config)) is None:
            return
        sizes[replica.name] = found
        if _is_downloaded(model, assignment) and not (model.random_weights or spec.rehearsal):
            number_bytes = 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2
            downloads[model.path, model.revision, model.from_job] = found.parameters * number_bytes
    needs = estimated_needs(spec, plan, sizes, gpu_bytes(ranks.device), sum(downloads.values()))
    if ranks.broadcast(not all(assignment.requested[role].covers(each) for role, each in needs.items())):
        raise Outgrown(needs)


def _is_downloaded(model: ModelSource, assignment: Assignment) -> bool:
    if is_on_hub(model):
        return "HF_HUB_CACHE" not in os.environ
    return "://" in (model.path or assignment.job_outputs.get(model.from_job or "", ""))
