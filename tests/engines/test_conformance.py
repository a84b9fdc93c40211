"""Every backend and layout trains as one device does, also across a resume and a gradient that is not finite."""

import importlib.util
from functools import cache

import pytest

from tests.engines.cases import Case, assert_identical
from tests.engines.conformance import assert_same_training, run_cases, run_plainly, saved_gradients
from tests.support.cluster.programs import unavailable
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_model

RECOMPUTE = {"settings": {"activationCheckpointing": True}, "label": "recompute"}
BFLOAT16 = {"settings": {"dtype": "bfloat16"}, "label": "bfloat16"}
FLOAT16 = {"settings": {"dtype": "float16"}, "label": "float16"}
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}

QUICK = [
    Case(),
    Case(head="value", **RECOMPUTE),
    Case(architecture="distilbert", head="score"),
    Case(architecture="gpt2", **BFLOAT16),
    Case("fsdp", "d2"),
    Case("fsdp", "d2", head="score", **FLOAT16),
    Case("fsdp", "m2", "qwen3", tied=False),
    Case("fsdp", "p2"),
    Case("mock", "d2", "gpt2"),
    Case("fsdp", "d2m2p2", "qwen2"),
]
LAYOUTS = ("d2", "m2", "p2", "d2m2p2")
MATRIX = [
    *(Case("fsdp", layout, tied=tied) for layout in LAYOUTS for tied in (True, False)),
    *(Case("fsdp", "d2m2p2", "qwen3", head, **RECOMPUTE) for head in ("language", "value", "score")),
    *(Case("fsdp", layout, **precision) for layout in LAYOUTS for precision in (BFLOAT16, FLOAT16)),
    *(Case("fsdp", "p2", architecture) for architecture in ("gpt2", "gpt_neox", "gemma2", "mixtral")),
    *(Case("fsdp", "m2", architecture) for architecture in ("gpt_neox", "olmo2", "gemma2", "mixtral")),
    Case("fsdp", "d2", "distilbert", "score"),
    Case("fsdp", "d2", "mixtral"),
    Case("fsdp", "d2", settings={"backendOptions": {"reshard_after_forward": False, "fused": False}}, label="options"),
    Case("fsdp", "d2p4"),
    Case("mock", "d2m2p2", "qwen3"),
]
SLOW = [case for case in MATRIX if case not in QUICK]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    @cache
    def folder(architecture, head, tied):
        return tiny_model(tmp_path_factory.mktemp("model"), architecture, head, tied, layers=4)

    return lambda case: folder(case.architecture, case.head, case.tied)


@pytest.fixture(scope="module")
def run_of(request, tmp_path_factory, model_folder):
    """Selected cases that need the same processes run together, since starting ranks costs more than a case."""
    selected = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]

    def kind(case):
        return case.layout.devices, case.backend if case.backend in ("deepspeed", "megatron") else "torch"

    @cache
    def run_all(devices, library):
        if not importlib.util.find_spec(library):
            unavailable(f"{library} is not installed")
        cases = [case for case in selected if kind(case) == (devices, library)]
        jobs = [(case, model_folder(case), tmp_path_factory.mktemp("checkpoint")) for case in cases]
        by_rank = run_ranks(devices, run_cases, jobs)
        return {str(case): (runs, checkpoint) for (case, _, checkpoint), *runs in zip(jobs, *by_rank, strict=True)}

    return lambda case: run_all(*kind(case))[str(case)]


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)], ids=str)
def test_it_trains_as_plain_transformers_does(case, run_of, model_folder):
    runs, checkpoint = run_of(case)
    for run in runs:
        assert not isinstance(run, str), run
        assert (run.losses, run.norms) == (runs[0].losses, runs[0].norms)
        assert_identical(run.end, runs[0].end)
    runs[0].gradients = saved_gradients(checkpoint)
    tolerance = TOLERANCES[case.settings.get("dtype", "float32")]
    assert_same_training(runs[0], run_plainly(model_folder(case), case.head), tolerance)
