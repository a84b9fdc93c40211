"""The settings in which some jobs differ, which is what tells the runs of a sweep apart."""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rljob_api.errors import ManifestError
from rljob_api.spec.job import GROUP
from rljob_api.validation import parse_spec

SWEEP_LABEL = f"{GROUP}/sweep"
# In a sweep of several of a chain's jobs, the one that this is a run of. Only runs of the same one are compared.
STAGE_LABEL = f"{GROUP}/sweep-stage"
# JSON, by path: swept values that the job's own spec does not show, such as those of the job that it starts from.
SWEPT_ANNOTATION = f"{GROUP}/swept"

# Variables may be secrets, and the rest changes nothing that a run learns, or is only a digest.
_NOT_COMPARED = {"env", "suspend", "files", "bundle"}
_SAYS_LITTLE_ALONE = re.compile(r"name|path|type|value|weight|limit|enabled|rank|alpha|everySteps|temperature|.*\]")
_MAX_VALUE_LENGTH = 200


def sweep_of(job: Mapping[str, Any]) -> str | None:
    return (job["metadata"].get("labels") or {}).get(SWEEP_LABEL)


def stage_of(job: Mapping[str, Any]) -> str | None:
    return (job["metadata"].get("labels") or {}).get(STAGE_LABEL)


def differences(jobs: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """For each job the same names, as short as is unambiguous, with its values. A job without a spec gets none."""
    settings = list(map(_settings, jobs))
    known = list(filter(None, settings))
    paths = dict.fromkeys(path for each in known for path in each)
    varied = [path for path in paths if len({each.get(path) for each in known}) > 1]
    # A section that one job lacks is told by that, and by the fields in which those that have it differ.
    absent = tuple(path for path in varied if any(each.get(path) == "unset" for each in known))
    varied = [
        path
        for path in varied
        if not path.startswith(tuple(f"{section}." for section in absent))
        or len({each[path] for each in known if path in each}) > 1
    ]
    names = {path: _short_name(path, varied) for path in varied}
    return [
        {name: each.get(path, "unset")[:_MAX_VALUE_LENGTH] for path, name in names.items() if each} for each in settings
    ]


def _settings(job: Mapping[str, Any]) -> Mapping[str, str]:
    swept = (job["metadata"].get("annotations") or {}).get(SWEPT_ANNOTATION, "{}")
    return _parsed_settings(json.dumps(job.get("spec") or {}), swept)


@functools.lru_cache(maxsize=4096)
def _parsed_settings(written: str, annotation: str) -> Mapping[str, str]:
    """With the defaults, so that leaving a field out and writing its default are the same."""
    spec, swept = json.loads(written), {}
    with suppress(ManifestError):
        spec = parse_spec(spec).model_dump(mode="json")
    with suppress(ValueError, AttributeError):
        swept = {str(path): _text(value) for path, value in json.loads(annotation).items()}
    leaves = (leaf for key, value in spec.items() if key not in _NOT_COMPARED for leaf in _leaves(key, value))
    inherits = any(":" in path for path in swept)
    return swept | {path: text for path, text in leaves if not (inherits and path.endswith(".fromJob"))}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        yield path, "set"
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        yield path, _text(value)


def _text(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _short_name(path: str, others: Sequence[str]) -> str:
    job, colon, own = path.partition(":") if re.match(r"[-a-z0-9]+:", path) else ("", "", path)
    parts = own.split(".")
    for count in range(2 if _SAYS_LITTLE_ALONE.fullmatch(parts[-1]) else 1, len(parts)):
        end = ".".join(parts[-count:])
        if not any(other != path and other.startswith(job + colon) and other.endswith(f".{end}") for other in others):
            return job + colon + end
    return path
