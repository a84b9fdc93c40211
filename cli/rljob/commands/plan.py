"""`rljob plan`."""

import json
from typing import Annotated

import typer

from rljob.commands.options import ManifestFile, Overrides


def plan(
    file: ManifestFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each job.")] = False,
    overrides: Overrides = None,
) -> None:
    """Check a manifest and show what it would take. Needs no cluster, network or torch."""
    from rljob.plan_view import plan_as_json, plan_as_text
    from rljob.preflight import inspect_files
    from rljob_api.manifest import load_manifest
    from rljob_api.plan import make_plan

    manifest = load_manifest(file, overrides or ())
    for job in manifest.jobs:
        job_plan = make_plan(job.spec)
        warnings = [*job_plan.warnings, *inspect_files(manifest, job)]
        print(json.dumps(plan_as_json(job, job_plan, warnings)) if as_json else plan_as_text(job, job_plan, warnings))
