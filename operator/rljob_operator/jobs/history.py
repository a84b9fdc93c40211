"""A job's curves, marks and some of its samples, and the ConfigMap that they are kept in.

A ConfigMap in the job's namespace outlives the pods and the operator, goes when the job goes, and is read with the
viewer's own rights. Its content is compressed and bounded, so that it stays well inside Kubernetes' 1 MiB.
"""

import base64
import gzip
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from rljob_api.images import MAX_THUMBNAIL_BYTES
from rljob_api.spec.job import GROUP
from rljob_operator.jobs.curves import Curves
from rljob_operator.jobs.names import Names

HISTORY_LABEL = f"{GROUP}/history"
# The list of jobs reads this from the ConfigMaps' metadata, without fetching their content.
GLANCE_ANNOTATION = f"{GROUP}/glance"

MAX_POINTS = 1024
MAX_MARKS = 100  # of each kind
MAX_SAMPLE_STEPS = 12
MAX_SAMPLE_BYTES = 256 << 10  # of all steps together, before compression

_KEY = "history.json.gz"
_MAX_UNPACKED_BYTES = 8 << 20
_MAX_TEXT_LENGTH = 6000

Json = dict[str, Any]
MarkKind = Literal["restart", "checkpoint"]


def names_of(job: Mapping[str, Any]) -> Names:
    return Names(*(job["metadata"][key] for key in ("namespace", "name", "uid")))


def history_name(job: Mapping[str, Any]) -> str:
    return f"{names_of(job).stem}-history"


@dataclass
class History:
    curves: Curves = field(default_factory=lambda: Curves(MAX_POINTS))
    marks: list[Json] = field(default_factory=list)  # kind, step and text
    samples: dict[int, list[Json]] = field(default_factory=dict)  # by step
    attempt: int | None = None  # the one that was last followed
    checkpoint_step: int = 0  # the newest that it told of
    outdated: bool = False  # the curves are to be read again from the first step

    def mark(self, kind: MarkKind, step: int, text: str) -> None:
        same_kind = [mark for mark in self.marks if mark["kind"] == kind]
        if len(same_kind) >= MAX_MARKS:
            self.marks.remove(same_kind[0])
        self.marks.append({"kind": kind, "step": step, "text": text})

    def abandon_after(self, step: int) -> None:
        """A step cannot be taken out of a mean or an extreme again, so the curves start over."""
        self.outdated = True
        self.samples = {kept: lines for kept, lines in self.samples.items() if kept <= step}

    def add_samples(self, lines: Any) -> None:
        """Keeps the newest step's, and earlier ones spread over the run, to compare them with."""
        if not isinstance(lines, list) or not lines or type(lines[0].get("step")) is not int:
            return
        kept, room = [], MAX_SAMPLE_BYTES // 2
        for line in map(_as_kept, lines):
            if (room := room - _size(line)) < 0:
                break
            kept.append(line)
        self.samples[lines[0]["step"]] = kept
        while len(self.samples) > MAX_SAMPLE_STEPS or _size(self.samples) > MAX_SAMPLE_BYTES:
            steps = sorted(self.samples)
            gaps = {step: after - before for before, step, after in zip(steps, steps[1:], steps[2:], strict=False)}
            del self.samples[min(gaps, key=gaps.__getitem__, default=steps[0])]

    def view(self) -> Json:
        return {"curves": self.curves.as_json(), "marks": self.marks, "glance": self.curves.glance()}

    def as_config_map(self, job: Mapping[str, Any]) -> Json:
        names = names_of(job)
        content = {
            "curves": self.curves.as_json(),
            "marks": self.marks,
            "samples": self.samples,
            "attempt": self.attempt,
            "checkpointStep": self.checkpoint_step,
            "outdated": self.outdated,
        }
        packed = gzip.compress(json.dumps(content, separators=(",", ":")).encode(), compresslevel=6, mtime=0)
        return {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {
                "name": history_name(job),
                "namespace": names.namespace,
                "labels": {HISTORY_LABEL: names.name},
                "annotations": {GLANCE_ANNOTATION: json.dumps(self.curves.glance())},
                "ownerReferences": [names.reference],
            },
            "binaryData": {_KEY: base64.b64encode(packed).decode()},
        }

    @classmethod
    def from_config_map(cls, config_map: Mapping[str, Any] | None) -> Self:
        """An empty history if there is none or it is damaged. The operator then fetches the curves again."""
        try:
            packed = base64.b64decode((config_map or {})["binaryData"][_KEY])
            content = json.loads(zlib.decompressobj(wbits=31).decompress(packed, _MAX_UNPACKED_BYTES))
            return cls(
                Curves.from_json(content["curves"], MAX_POINTS),
                [{"kind": mark["kind"], "step": int(mark["step"]), "text": mark["text"]} for mark in content["marks"]],
                {int(step): list(lines) for step, lines in content["samples"].items()},
                content["attempt"],
                int(content["checkpointStep"]),
                bool(content.get("outdated", True)),  # release 0.1.0 kept no exact figures
            )
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, zlib.error):
            return cls()


def _size(value: Any) -> int:
    return len(json.dumps(value))


def _as_kept(line: Any) -> Any:
    """A thumbnail is of use only whole."""
    if not isinstance(line, dict) or not isinstance(thumbnails := line.get("thumbnails"), list):
        return _shortened(line)
    fit = sum(len(str(each)) for each in thumbnails) <= MAX_THUMBNAIL_BYTES
    return _shortened(line) | {"thumbnails": thumbnails if fit else []}


def _shortened(value: Any) -> Any:
    """Long texts lose their middle: the answer, and any trick, is usually at the end."""
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    if isinstance(value, str) and len(value) > _MAX_TEXT_LENGTH:
        half = _MAX_TEXT_LENGTH // 2
        return f"{value[:half]}\n[… {len(value) - 2 * half} more characters are in samples.jsonl …]\n{value[-half:]}"
    return value
