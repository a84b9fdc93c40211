"""A job whose fast kernel is wrong trains on the plain one, and its status says so."""

import pytest

from rljob_worker.modeling.cached_attention import attend_to_cache
from tests.algorithms.toy import toy_spec
from tests.support.jobs import run_job
from tests.support.tiny import tiny_model


@pytest.mark.parametrize(
    ("allocation", "start"), [("d1", "The fast"), ("hf.d1+d1", "On a generation server: The fast")]
)
def test_the_status_names_the_kernel(tmp_path, monkeypatch, allocation, start):
    for name, value in {"cpu": lambda query, *_: query, "_checked": set(), "_in_use": {}}.items():
        monkeypatch.setattr(attend_to_cache, name, value)
    actor = tiny_model(tmp_path / "actor", chat=False)
    result = run_job(toy_spec(tmp_path, actor, "grpo", steps=2, allocation=allocation), tmp_path)
    assert any(warning.startswith(f"{start} form of attention over the cache") for warning in result.status.warnings)
    assert max(line["logprob_mismatch_max"] for line in result.metrics[1:]) < 1e-4
