"""Every backend and layout trains as one device does, also across a resume and a gradient that is not finite."""

from functools import cache

import pytest

from tests.engines.cases import SIZES, Case, assert_identical, require, step_groups, zero
from tests.engines.conformance import assert_same_training, run_cases, run_plainly, saved_gradients
from tests.support.ranks import run_ranks
from tests.support.tiny import VOCABULARY, tiny_model

RECOMPUTE = {"settings": {"activationCheckpointing": True}, "label": "recompute"}
BFLOAT16 = {"settings": {"dtype": "bfloat16"}, "label": "bfloat16"}
FLOAT16 = {"settings": {"dtype": "float16"}, "label": "float16"}
HOST = {"device": "cpu"}
NO_SEQUENCE_PARALLELISM = {"backendOptions": {"transformer": {"sequence_parallel": False}}}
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
    Case("fsdp", "c2"),
    Case("fsdp", "d2e2", "qwen3_moe"),
]
SPLIT_BY_M = ("qwen3_moe", "qwen3_5_text", "gemma3_text", "deepseek_v3", "granite", "granitemoe", "phi")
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
    *(Case("deepspeed", "d2", tied=tied, **zero(stage)) for stage in range(4) for tied in (True, False)),
    *(Case("deepspeed", "d2", **zero(stage, dtype)) for stage in range(4) for dtype in ("bfloat16", "float16")),
    *(Case("deepspeed", "d2", **zero(stage, offload_optimizer=HOST)) for stage in (1, 2)),
    Case("deepspeed", "d2", **zero(3, offload_optimizer=HOST, offload_param=HOST)),
    Case("deepspeed", "d2", head="value", settings=zero(3)["settings"] | RECOMPUTE["settings"], label="recompute"),
    *(Case("deepspeed", layout, "qwen3", **zero(stage)) for layout in ("m2", "p2") for stage in (0, 2)),
    *(Case("deepspeed", "p2", **zero(stage, dtype)) for stage in (0, 1) for dtype in ("bfloat16", "float16")),
    Case("deepspeed", "p2", head="score"),
    Case("deepspeed", "d2m2", "qwen2", **zero(3)),
    Case("deepspeed", "d2m2p2", "qwen3"),
    *(Case("megatron", layout, tied=tied) for layout in LAYOUTS for tied in (True, False)),
    *(Case("megatron", "m2", architecture) for architecture in ("qwen2", "qwen3")),
    *(Case("megatron", layout, "qwen3", head, **RECOMPUTE) for layout, head in (("m2", "value"), ("p2", "score"))),
    *(Case("megatron", "d2", **zero(stage, dtype)) for stage in (0, 2) for dtype in ("bfloat16", "float16")),
    Case("megatron", "p2", **zero(0)),
    Case("megatron", "m2", "qwen3", settings=NO_SEQUENCE_PARALLELISM, label="whole-sequences"),
    Case("megatron", "d2", settings={"backendOptions": {"ddp": {"overlap_grad_reduce": True}}}, label="overlap"),
    *(Case("fsdp", layout, "qwen3") for layout in ("d2c2", "c2m2", "c4", "c2p2")),  # c2m2 and c4 repeat key heads
    *(Case("fsdp", "c2", head=head, **RECOMPUTE) for head in ("language", "value", "score")),
    *(Case("fsdp", "c2", **precision) for precision in (BFLOAT16, FLOAT16)),
    *(Case("fsdp", layout, "qwen3_moe") for layout in ("c2e2", "d4e2", "d2c2e4", "d2m2e2", "d2p2e2")),
    *(Case("fsdp", layout, "qwen3_moe", "value", **RECOMPUTE) for layout in ("c2e2", "d4e2")),
    Case("fsdp", "d2e2", "qwen3_moe", **FLOAT16),
    *(Case("fsdp", "d4e2", architecture) for architecture in ("gpt_oss", "mixtral")),
    Case("mock", "d2c2e2", "qwen3_moe"),
    *(Case("fsdp", "c2e2", architecture) for architecture in ("gpt_oss", "deepseek_v3", "granitemoe")),
    *(Case("fsdp", "c2", architecture) for architecture in ("qwen3_5_text", "gemma3_text", "granite", "phi", "phi3")),
    *(Case("fsdp", "p2", architecture) for architecture in (*SPLIT_BY_M, "gpt_oss", "phi3")),
    *(Case("fsdp", "m2", architecture) for architecture in SPLIT_BY_M),
    *(Case("megatron", layout, "qwen3_moe") for layout in ("d2", "d2e2", "m2", "d4e2", "d2m2e2", "d2p2e2")),
    Case("megatron", "d2e2", "qwen3_moe", "value", **RECOMPUTE),
    *(Case("megatron", layout, "qwen3_moe", **zero(0)) for layout in ("d4e2", "d2m2e2")),
    Case("megatron", "d2e2", "qwen3_moe", **zero(1, "float16")),
]
SLOW = [case for case in MATRIX if case not in QUICK]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """The vocabulary divides among no number of ranks, and the batches use the padding token."""

    @cache
    def folder(architecture, head, tied, layers, rounds):
        special = {"vocab_size": VOCABULARY + 1, "pad_token_id": step_groups()[0][0][0].ids[1]}
        special |= SIZES.get(architecture, {})
        if rounds and "num_experts_per_tok" in special:  # or else rounding would choose other experts
            special["num_experts_per_tok"] = special["num_local_experts"]
        return tiny_model(tmp_path_factory.mktemp("model"), architecture, head, tied, layers, **special)

    def folder_of(case):
        layers, rounds = 4 if case.layout.pipeline > 1 else 2, case.settings.get("dtype", "float32") != "float32"
        return folder(case.architecture, case.head, case.tied, layers, rounds)

    return folder_of


@pytest.fixture(scope="module")
def run_of(request, tmp_path_factory, model_folder):
    """Selected cases that need the same processes run together, since starting ranks costs more than a case."""
    selected = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]

    def kind(case):
        return case.layout.devices, case.backend if case.backend in ("deepspeed", "megatron") else "torch"

    @cache
    def run_all(devices, library):
        require(library)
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
