"""What c and e promise beside the gradient, which the conformance suite checks."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import rank_memory
from rljob_api.errors import UserError
from rljob_worker.core.batch import Batch
from rljob_worker.engines.blueprint import empty_model
from rljob_worker.engines.tensor_plan import tensor_plan
from rljob_worker.modeling.loading import load_config, model_class
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import SIZES, Case, assert_close, train, weights_of
from tests.support.ranks import run_ranks
from tests.support.tiny import completed, plain_logprobs, plain_model, random_groups, tiny_model


def assert_same_update(case, folder, groups):
    def update(ranks, case):
        engine = case.engine(ranks, folder, max_tokens=400)
        start, result = weights_of(engine), train(engine, groups)
        return result.grad_norm, {name: weight - start[name] for name, weight in weights_of(engine).items()}

    (norm, changes), (expected_norm, expected) = run_ranks(2, update, case)[1], update(Ranks(), Case())
    assert_close(norm, expected_norm, 1e-4)
    for name, change in expected.items():
        assert_close(changes[name], change, 1e-3, name)


@pytest.mark.slow
def test_a_long_shared_prefix_may_end_in_any_slice(tmp_path):
    assert_same_update(Case("fsdp", "c2"), tiny_model(tmp_path), random_groups([(150, 9, 4, 11), (70, 3, 8)]))


def test_a_row_may_be_shorter_than_c(tmp_path):
    folder, sequence = tiny_model(tmp_path), completed([9], [17])
    by_rank = run_ranks(2, lambda ranks: Case("fsdp", "c2").engine(ranks, folder).forward(Batch.of([[sequence]])))
    for outputs in by_rank:
        assert_close(outputs.logprobs, plain_logprobs(plain_model(folder), sequence, 0.7).detach(), 1e-5)


@pytest.mark.slow
def test_a_rank_whose_experts_no_token_chooses_keeps_step(tmp_path):
    folder = tiny_model(tmp_path, "gpt_oss", **SIZES["gpt_oss"])
    weights = load_file(folder / "model.safetensors")
    shunned = {name: torch.tensor([0.0, 0, -99, -99]) for name in weights if name.endswith("router.bias")}
    assert shunned
    save_file(weights | shunned, folder / "model.safetensors")
    case = Case("fsdp", "d2e2", settings={"activationCheckpointing": True})
    assert_same_update(case, folder, random_groups([(5, 3, 9), (7, 4)]))


@pytest.mark.slow
def test_a_rank_has_only_its_own_experts_until_the_weights_are_streamed(tmp_path):
    rank_memory.write_model(tmp_path, rank_memory.MIXTURE | {"num_hidden_layers": 1})
    for peaks in run_ranks(2, lambda ranks: rank_memory.experts_peaks(tmp_path, "d2e2", ranks)):
        held = {phase: experts for phase, (experts, _) in peaks.items()}
        assert held == {"loading": 8, "training": 8, "saving": 8, "resuming": 8, "streaming": 16}


@pytest.mark.slow
def test_files_with_other_experts_than_the_config_are_refused(tmp_path):
    folder = tiny_model(tmp_path / "model", "qwen3_moe", **SIZES["qwen3_moe"])
    wider = tiny_model(tmp_path / "wider", "qwen3_moe", **SIZES["qwen3_moe"] | {"moe_intermediate_size": 32})
    (wider / "model.safetensors").replace(folder / "model.safetensors")

    def load(ranks):
        with pytest.raises(UserError) as refusal:
            Case("fsdp", "d2e2").engine(ranks, folder)
        return str(refusal.value)

    assert all("Use files that belong together" in message for message in run_ranks(2, load))


def test_attention_with_a_weight_that_the_plan_leaves_out_stays_whole_along_m(tmp_path):
    config = load_config(tiny_model(tmp_path, "phi", qk_layernorm=True))
    plan = tensor_plan(empty_model(config, model_class("language"), trust_remote_code=False))
    assert {name.rpartition(".")[2] for name in plan} == {"fc1", "fc2"}


@pytest.mark.parametrize("settings", [{"freezeVision": True}, {"balancingCoefficient": 0.1}], ids=str)
def test_a_setting_that_the_model_has_no_use_for_is_refused_at_start_up(tmp_path, settings):
    with pytest.raises(UserError, match=rf"actor\.{next(iter(settings))}: .* llama model has no .*Remove it"):
        Case(settings=settings).engine(Ranks(), tiny_model(tmp_path))
