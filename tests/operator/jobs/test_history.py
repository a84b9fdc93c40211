"""What is kept of a run."""

import base64
import gzip
import json
import random
from itertools import pairwise
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob_operator.jobs.curves import MAX_METRICS, Curves
from rljob_operator.jobs.history import MAX_POINTS, MAX_SAMPLE_STEPS, History

JOB = {"metadata": {"namespace": "team", "name": "job", "uid": "0123456789"}}


@settings(max_examples=40)
@given(st.lists(st.none() | st.floats(1, 100), min_size=1, max_size=200), st.integers(1, 50))
def test_each_point_has_the_mean_and_extremes_of_its_steps_however_they_arrive(values, chunk):
    lines, curves = [{"step": step, "loss": value} for step, value in enumerate(values)], Curves(16)
    for start in range(0, len(lines), chunk):
        curves = Curves.from_json(json.loads(json.dumps(curves.as_json())), 16)
        curves.extend(lines[max(start - 3, 0) : start + chunk])
    kept = curves.as_json()
    assert len(kept["steps"]) <= 16
    assert (kept["steps"][0], kept["steps"][-1]) == (0, len(values) - 1)
    for point, (after, step) in enumerate(zip([-1, *kept["steps"]], kept["steps"], strict=False)):
        own = [value for value in values[after + 1 : step + 1] if value is not None]
        found = [kept["series"]["loss"][key][point] if kept["series"] else None for key in ("mean", "low", "high")]
        assert found == (pytest.approx([fmean(own), min(own), max(own)], rel=2e-3) if own else [None] * 3)


def test_what_is_not_a_number_is_passed_over():
    curves = Curves(16)
    curves.extend([7, {"step": "1"}, {"step": 1, "a": "text", "b": True, "c": 1e300, "d": float("nan"), "e": 2}, {}])
    assert curves.as_json()["series"] == {"e": {"count": [1], "mean": [2]}}


def test_the_worst_history_fits_a_config_map():
    history, draw = History(), random.Random(0)
    names = ["reward", "loss", "kl", "grad_norm", *(f"metric/{number}" for number in range(2 * MAX_METRICS))]
    history.curves.extend(
        {"step": step, **{name: draw.uniform(-1, 1) * 10 ** draw.randint(-30, 30) for name in names}}
        for step in range(1, MAX_POINTS - 1)
    )
    for step in range(1, 400):
        history.mark("checkpoint", step, "Checkpoint")
    for step in range(1, 6):
        texts = [base64.b85encode(draw.randbytes(20_000)).decode() for _ in range(64)]
        history.add_samples([{"step": step, "completion": text} for text in texts])
    config_map = history.as_config_map(JOB)
    assert len(json.dumps(config_map)) < 1 << 20
    assert History.from_config_map(config_map).samples[5][0]["completion"].endswith(texts[0][-100:])


def test_samples_are_kept_from_the_whole_run():
    history = History()
    for step in range(1, 1001):
        history.add_samples([{"step": step, "completion": "text"}])
    steps = sorted(history.samples)
    assert (len(steps), steps[0], steps[-1]) == (MAX_SAMPLE_STEPS, 1, 1000)
    assert max(after - before for before, after in pairwise(steps)) < 200


@pytest.mark.parametrize(
    "content", [b"junk", gzip.compress(b"[]"), gzip.compress(b" " * (64 << 20) + b"{}", 1)], ids=range(3)
)
def test_a_damaged_history_reads_as_empty(content):
    config_map = {"binaryData": {"history.json.gz": base64.b64encode(content).decode()}}
    assert History.from_config_map(config_map).curves.steps == []
