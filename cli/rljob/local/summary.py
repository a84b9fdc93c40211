"""What a finished run shows: samples from before and after training, and where the model is."""

import json
import statistics
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rljob.local.display import short_path
from rljob.terminal import headline, printable
from rljob_api.spec import RLJobSpec
from rljob_worker.output.lines import METRICS, SAMPLES, whole_lines
from rljob_worker.output.record import MODEL, read_record
from rljob_worker.output.store import Store

_SAMPLES_SHOWN = 4
_STEPS_AVERAGED = 5
_PROMPT_LENGTH, _COMPLETION_LENGTH = 100, 240

Line = dict[str, Any]


def summarize(store: Store, spec: RLJobSpec) -> str:
    first, last = _first_and_last_samples(store)
    parts = [_samples("Before training" if last else "Samples", first), _samples("After training", last)]
    record = read_record(store)
    model_step = record.result.model_step if record and record.result else None
    parts.append(
        "\n".join([*_results(list(_lines(store, METRICS)), spec, model_step), *_places(store, spec.rehearsal)])
    )
    return printable("\n\n".join(filter(None, parts)))


def _lines(store: Store, name: str) -> Iterator[Line]:
    with suppress(FileNotFoundError), store.reading(name) as file:
        yield from (json.loads(line) for _, line in whole_lines(file))


def _first_and_last_samples(store: Store) -> tuple[list[Line], list[Line]]:
    first: list[Line] = []
    last: list[Line] = []
    for sample in _lines(store, SAMPLES):
        if not first or sample["step"] == first[0]["step"]:
            first.append(sample)
        elif last and sample["step"] == last[0]["step"]:
            last.append(sample)
        else:
            last = [sample]
    return first, last


def _samples(title: str, samples: list[Line]) -> str:
    """Evenly spaced ones, not the best."""
    shown = samples[:: max(1, len(samples) // _SAMPLES_SHOWN)][:_SAMPLES_SHOWN]
    rows = [
        f"  {'' if sample.get('reward') is None else format(sample['reward'], '.2f'):>6}  "
        f"{_excerpt(sample.get('prompt'), _PROMPT_LENGTH)} | {_excerpt(sample.get('completion'), _COMPLETION_LENGTH)}"
        for sample in shown
    ]
    return "\n".join([f"{title} (step {shown[0]['step']}; reward, prompt | completion):", *rows]) if shown else ""


def _excerpt(value: Any, length: int) -> str:
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content")
    text = " ".join(str(value or "").split())
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _results(metrics: list[Line], spec: RLJobSpec, model_step: int | None) -> Iterator[str]:
    name = "reward" if any("reward" in line for line in metrics) else "loss"
    values = [line[name] for line in metrics if line.get(name) is not None]
    if count := min(_STEPS_AVERAGED, len(values) - 1 if values else 0):
        end = f"over the last {count} steps" if count > 1 else "at the last"
        yield f"{name.capitalize()}: {values[0]:.3g} at the first step, {statistics.fmean(values[-count:]):.3g} {end}"
    evaluations = [(line["step"], headline({k: v for k, v in line.items() if "eval/" in k})) for line in metrics]
    evaluations = [(step, text) for step, text in evaluations if text]
    best = [(step, f"{text}  (the model's step)") for step, text in evaluations[1:-1] if step == model_step]
    for step, text in evaluations[:1] + best + evaluations[1:][-1:]:
        yield f"Evaluation at step {step}: {text}"
    for step in (line["checkpoint_step"] for line in metrics if spec.resume_from and "checkpoint_step" in line):
        yield f"The weights are those of the checkpoint of step {step:.0f}."
    if any("pass@" in text for _, text in evaluations):
        named = spec.evaluation.pass_reward
        reward = f"the reward {named}" if named else "the total reward"
        yield f"A completion passes when {reward} is at least {spec.evaluation.pass_threshold:g}."


def _places(store: Store, rehearsal: bool) -> Iterator[str]:
    folder = short_path(store.location)
    yield f"Metrics: {folder}/{METRICS}"
    if store.exists(MODEL):
        yield f"Model: {folder}/{MODEL}"
    if rehearsal:
        yield "This was a rehearsal on tiny random models. It shows that the job runs, and nothing of what it learns."
