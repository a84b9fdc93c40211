"""Finds out what an attempt's inputs are."""

import importlib.metadata
from contextlib import suppress
from pathlib import Path
from typing import Any

from rljob_api.plan import Plan
from rljob_api.spec import RLJobSpec
from rljob_api.steering import steered_values
from rljob_worker.data.dataset import Dataset
from rljob_worker.data.loading import Data
from rljob_worker.output.inputs import Inputs
from rljob_worker.output.store import Store
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.training.provenance.models import ModelFiles
from rljob_worker.training.provenance.rows import sources_by_field

_PACKAGES = ("rljob", "torch", "transformers")


def survey(
    spec: RLJobSpec,
    plan: Plan,
    sources: ModelSources,
    data: Data,
    code: dict[str, str],
    ranks: Ranks,
    reporter: Reporter,
) -> Inputs:
    """A collective. The ranks share the reading of the models, and all get the same answer."""
    weights: dict[str, str] = {}
    model_files: dict[str, str] = {}
    known: dict[Path, dict[str, str]] = {}
    for replica in () if spec.rehearsal else plan.replicas:
        folder = sources.fetch(replica.model, replica.field, weights=not replica.model.random_weights)
        reporter.progress(f"identifying the {replica.name} model")
        store, checksums = Store(str(folder)), known.setdefault(folder, {})
        files = ranks.broadcast(ModelFiles.find(replica, store))
        unread = [name for name in (*files.weights, *files.others) if name not in checksums]
        share = {name: store.describe(name, reporter.progress).xxh3_128 for name in unread[ranks.rank :: ranks.size]}
        for each in ranks.all_gather(share):
            checksums |= each
        weights[replica.field] = files.weights_identity(checksums, spec.seed)
        model_files |= files.others_identity(checksums)
    read: list[Dataset] = [*([data.train] if spec.algorithm.trains else []), *data.eval.values()]
    datasets = dict(zip(sources_by_field(spec), read, strict=True))
    inputs = Inputs(
        weights=weights,
        model_files=model_files,
        data={field: dataset.fingerprint for field, dataset in datasets.items()},
        row_counts={field: dataset.counts for field, dataset in datasets.items()},
        code=code,
        settings=_settings(spec, plan),
        packages=_packages(),
        steered=steered_values(spec),
    )
    return ranks.broadcast(inputs)


def _settings(spec: RLJobSpec, plan: Plan) -> dict[str, Any]:
    order = {
        "spec.seed": spec.seed,
        "spec.data.shuffle": spec.data.shuffle,
        "spec.data.lastBatch": spec.data.last_batch,
    }
    return order | {f"{each.field}.lora.alpha": each.model.lora.alpha for each in plan.replicas if each.model.lora}


def _packages() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):  # RLJob may run from a clone
            versions[name] = importlib.metadata.version(name)
    return versions
