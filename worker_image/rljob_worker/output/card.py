"""A model's card: what it was made from, its scores and its manifest. No torch here."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml

from rljob_api.spec.job import API_VERSION, KIND
from rljob_api.status import Edit
from rljob_worker.output.origin import Origin

CARD = "README.md"
_LATER = "These were changed only after this model's step, so it was trained with the earlier values:"

Line = dict[str, Any]


def model_card(origin: Origin, step: int, metrics: Iterable[Line], edits: Sequence[Edit], is_adapter: bool) -> str:
    """`metrics` are the lines of metrics.jsonl, and may go beyond the step."""
    algorithm, actor = origin.spec["algorithm"]["name"], origin.spec["models"]["actor"]
    generates = "image-text-to-text" if origin.sees_images else "text-generation"
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if algorithm == "rewardModel" else generates,
        **({"base_model": origin.base} if origin.revision else {}),
        "tags": ["rljob", algorithm],
    }
    base = f"the model of the job `{actor['fromJob']}`" if "fromJob" in actor else f"`{actor['path']}`"
    base += f" at commit `{origin.revision}`" if origin.revision else ""
    manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": origin.job_name}, "spec": origin.spec}
    parts = [
        f"---\n{_as_yaml(header)}---",
        f"# {origin.job_name}",
        f"{'LoRA adapters for ' if is_adapter else 'This is '}{base}, after {step} steps of `{algorithm}` with RLJob.",
        *_scores([line for line in metrics if line["step"] <= step]),
        "## Manifest",
        "Settings of pods and trackers are left out, and so is text that may be secret.",
        f"````yaml\n{_as_yaml(manifest)}````",
        *_edits("These settings were changed during the run:", [edit for edit in edits if edit.step <= step]),
        *_edits(_LATER, [edit for edit in edits if edit.step > step]),
    ]
    return "\n\n".join(parts) + "\n"


def _edits(title: str, edits: list[Edit]) -> list[str]:
    return [title, "\n".join(f"- From step {edit.step}, {edit}" for edit in edits)] if edits else []


def _scores(lines: list[Line]) -> Iterator[str]:
    evaluated = [line for line in lines if any(name.startswith("eval/") for name in line)]
    for title, among, names in (
        ("Scores on held-out rows", evaluated, [name for line in evaluated[-1:] for name in line if _is_score(name)]),
        ("Scores on training batches", [line for line in lines if line["step"]], ["reward", "loss"]),
    ):
        shown = among[:1] + among[1:][-1:]
        if names := [name for name in names if any(line.get(name) is not None for line in shown)]:
            rows = [["metric", *(f"step {line['step']}" for line in shown)], ["---"] * (1 + len(shown))]
            rows += [[f"`{name}`", *(_number(line.get(name)) for line in shown)] for name in names]
            yield from (f"## {title}", "\n".join(f"| {' | '.join(row)} |" for row in rows))


def _is_score(name: str) -> bool:
    return name.startswith("eval/") and not name.endswith(("/error", "/completion_tokens", "/unscored_share"))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _as_yaml(document: dict[str, Any]) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
