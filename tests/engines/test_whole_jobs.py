"""Every algorithm on every backend gives the job that one device gives."""

from functools import cache

import pytest

from tests.algorithms.toy import toy_spec, weights_in
from tests.engines.cases import SIZES, assert_close, require
from tests.support import jobs
from tests.support.megatron_on_cpu import let_megatron_run_on_cpu
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.slow

ALGORITHMS = {
    "sft": {},
    "dpo": {},
    "rewardModel": {},
    "grpo": {"samplesPerPrompt": 4, "klCoefficient": 0.05},
    "ppo": {"klCoefficient": 0.05},
    "onlineDpo": {},
}
BACKENDS = {"fsdp": "m2", "mock": "p2", "deepspeed": "d2", "megatron": "d2"}
PER_CALL = "actor_gen:m2,actor_train:d2,actor_inf:p2,critic_train:p2,critic_inf:m2,*:d2"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @cache
    def model(architecture):
        return tiny_model(tmp_path_factory.mktemp("model"), architecture, chat=False, **SIZES.get(architecture, {}))

    @cache
    def run(algorithm, backend="hf", allocation="d1", architecture="llama", **more):
        folder, settings = tmp_path_factory.mktemp("job"), {"name": algorithm, **ALGORITHMS[algorithm], **more}
        spec = toy_spec(folder, model(architecture), settings, steps=2, allocation=allocation)
        spec["models"]["actor"] |= {"backend": backend, "optimizer": {"learningRate": 1e-3, "epsilon": 1e-4}}
        if algorithm == "ppo":
            spec["models"]["critic"] = {"backend": backend}
        with pytest.MonkeyPatch.context() as patch:
            if backend == "megatron":
                patch.setattr(jobs, "main", lambda main=jobs.main: let_megatron_run_on_cpu() or main())
            return jobs.run_job(spec | {"checkpoint": {"everySteps": 1}}, folder)

    return run


def assert_same_job(result, expected, algorithm):
    samples = algorithm in ("grpo", "ppo", "onlineDpo")
    trained = ["loss", "grad_norm", *["reward"] * samples, *["critic/grad_norm"] * (algorithm == "ppo")]
    evaluated = ["eval/reward" if samples else "eval/loss"]
    each_line = (evaluated, trained, trained + evaluated)
    for line, expected_line, keys in zip(result.metrics, expected.metrics, each_line, strict=True):
        for key in keys:
            assert line[key] == pytest.approx(expected_line[key], rel=1e-3, abs=1e-5), key
    weights, expected_weights = weights_in(result.folder / "model"), weights_in(expected.folder / "model")
    assert weights.keys() == expected_weights.keys() != set()
    for name, weight in weights.items():
        assert_close(weight, expected_weights[name], 1e-4, name)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_on_every_backend(run, algorithm, backend):
    require(backend)
    assert_same_job(run(algorithm, backend, BACKENDS[backend]), run(algorithm), algorithm)


@pytest.mark.parametrize("backend", ["fsdp", "deepspeed", "megatron"])
def test_ppo_with_a_layout_for_each_call(run, backend):
    require(backend)
    assert_same_job(run("ppo", backend, PER_CALL), run("ppo"), "ppo")


@pytest.mark.parametrize(
    ("algorithm", "backend", "allocation"),
    [("dpo", "fsdp", "c2"), ("ppo", "fsdp", "c2e2"), ("grpo", "fsdp", "d2e2"), ("grpo", "megatron", "d2e2")],
)
def test_a_mixture_with_c_and_e(run, algorithm, backend, allocation):
    require(backend)
    assert_same_job(
        run(algorithm, backend, allocation, "qwen3_moe"), run(algorithm, architecture="qwen3_moe"), algorithm
    )


def test_replay_and_the_experts_metrics_with_c_and_e(run):
    result = run("grpo", "fsdp", "c2e2", "qwen3_moe", routingReplay=True)
    expected = run("grpo", architecture="qwen3_moe", routingReplay=True)
    assert_same_job(result, expected, "grpo")
    assert result.metrics[1]["experts/disagreement"] == 0
    assert result.metrics[1]["experts/max_load"] == pytest.approx(expected.metrics[1]["experts/max_load"])
