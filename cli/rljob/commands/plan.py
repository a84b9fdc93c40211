"""`rljob plan`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from rljob.commands.options import ManifestFile, OneJob, Overrides


def plan(
    file: ManifestFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each job.")] = False,
    overrides: Overrides = None,
    only: OneJob = None,
    model_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The config.json of models that are not on this machine.")
    ] = None,
    device_memory: Annotated[
        float | None, typer.Option(metavar="GIB", min=0.1, help="The memory of one device.  [default: the GPU's]")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as A100.  [default: the profile's name, or else H100]")
    ] = None,
) -> None:
    """Check a manifest and show what it would take. Needs no cluster, network or torch."""
    from rljob.image_checks import inspect_images
    from rljob.model_checks import check_models
    from rljob.plan_view import plan_as_json, plan_as_text
    from rljob.preflight import inspect_files
    from rljob.sizing import find_hardware, find_sizing, search_allocations
    from rljob_api.allocation import AUTO
    from rljob_api.auto.choice import with_choice
    from rljob_api.hardware import GIB
    from rljob_api.manifest import load_manifest
    from rljob_api.plan import make_plan

    manifest = load_manifest(file, overrides or (), only)
    for job in manifest.chosen(only):
        hardware = find_hardware(job.spec, gpu, device_memory)
        if job.spec.allocation == AUTO and sys.stderr.isatty():
            print(f"{job.name}: searching, which for hundreds of devices can take minutes...", file=sys.stderr)
        options = search_allocations(manifest, job.spec, model_config, hardware) if job.spec.allocation == AUTO else []
        job = job.model_copy(update={"spec": with_choice(job.spec, options[0].choice if options else None)})
        job_plan = make_plan(job.spec)
        sizing = find_sizing(manifest, job.spec, job_plan, model_config, hardware.memory / GIB)
        warnings = [*job_plan.warnings, *inspect_files(manifest, job)]
        warnings += [*check_models(manifest, job.spec, job_plan, model_config), *(sizing.warnings if sizing else ())]
        warnings += inspect_images(manifest, job, job_plan, model_config)
        found = job, job_plan, sizing, warnings, options
        print(json.dumps(plan_as_json(*found)) if as_json else plan_as_text(*found))
