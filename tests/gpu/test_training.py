"""Training in bfloat16 on the GPU's path, against plain float32 on the CPU."""

from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rljob_api.memory import CHUNK_LOGITS
from rljob_worker.core.batch import Batch
from rljob_worker.modeling import attention
from rljob_worker.modeling.attention import Form
from rljob_worker.modeling.head import language_outputs
from rljob_worker.modeling.leaves import check_leaves
from rljob_worker.modeling.outputs import Wants
from rljob_worker.modeling.packing import pack
from rljob_worker.modeling.paths import paths_of, places
from tests.engines.cases import Case, assert_close, batch_of, step_groups
from tests.engines.conformance import assert_same_training, run_cases, run_plainly, saved_gradients
from tests.modeling.networks import network_of
from tests.support.tiny import completed, plain_logprobs, plain_model, random_groups, tiny_model

pytestmark = pytest.mark.gpu

TOLERANCE = 6e-2
CASES = [
    Case(),
    Case(architecture="qwen3", tied=False, settings={"activationCheckpointing": True}, label="recompute"),
    Case(architecture="qwen2", head="value"),
    Case(architecture="gpt2", head="score"),
    Case(architecture="gemma2"),
]


@pytest.fixture
def deterministic(monkeypatch):
    """A resume is compared bit for bit."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_engine_trains_as_plain_transformers_does(case, ranks, tmp_path, deterministic):
    folder = tiny_model(tmp_path / "model", case.architecture, case.head, case.tied)
    [run] = run_cases(ranks, [(case, folder, tmp_path / "checkpoint")])
    assert not isinstance(run, str), run
    run.gradients = saved_gradients(tmp_path / "checkpoint")
    assert_same_training(run, run_plainly(folder, case.head), TOLERANCE)


@pytest.mark.parametrize("window", [None, 8, 100])
def test_prefixes_within_prefixes_give_the_plain_gradient(tmp_path, gpu, window):
    system, *prompts = (group[0].ids for group in random_groups([(70, 0), (90, 0), (5, 0), (130, 0)]))
    endings = [sequence.ids for sequence in random_groups([(2, 30, 1, 70)], seed=1)[0]]
    groups = [[completed(system + prompt, ending) for ending in endings] for prompt in prompts]
    plain = plain_model(tiny_model(tmp_path, "mistral", sliding_window=window))
    expected = torch.cat([plain_logprobs(plain, sequence) for group in groups for sequence in group])
    network = network_of(tmp_path, dtype=torch.bfloat16, device=gpu)
    logprobs = network(pack(Batch.of(groups), "language").to(gpu)).logprobs
    expected.sum().backward(), logprobs.sum().backward()

    torch.testing.assert_close(logprobs.cpu(), expected, atol=TOLERANCE, rtol=0)
    for (name, ours), theirs in zip(network.model.named_parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad.float().cpu(), theirs.grad, TOLERANCE, name)


def test_a_long_prompts_keys_are_held_once(gpu):
    check_leaves(gpu, torch.bfloat16)
    batch = Batch.of([[completed([0] * 8000, [sample] * 512) for sample in range(1, 17)]])
    inputs = pack(batch, "language")
    tokens, segments, paths = inputs.tokens, inputs.segments, list(map(places, paths_of(inputs.segments.runs)))
    generator = torch.Generator().manual_seed(0)
    *inputs, pull = (torch.randn(tokens.numel(), heads, 8, generator=generator).bfloat16() for heads in (2, 1, 1, 2))
    query, key, value = (tensor.to(gpu).requires_grad_() for tensor in inputs)
    kept = []
    with (
        patch.object(attention, "_forward", wraps=attention._forward) as kernel,
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor),
    ):
        output = segments.attend(0, query, key, value, Form(0.5))
    gradients = torch.autograd.grad(output, (query, key, value), pull.to(gpu))

    assert key.shape == (16_176, 1, 8)
    assert {len(tensor) for tensor in kept} == {16_176}
    # The kernel reads the pack's own keys, and then the prompt's among them.
    assert [(len(call.args[1]), call.args[1].data_ptr()) for call in kernel.call_args_list] == [
        (16_176, key.data_ptr()),
        (8000, key.data_ptr()),
    ]
    plain = [tensor.float().requires_grad_() for tensor in inputs]
    for index, path in enumerate(paths):
        own = torch.arange(8000 if index else 0, len(path))  # the prompt's outputs count once
        by_head = (tensor.transpose(0, 1)[None] for tensor in (plain[0][path[own]], plain[1][path], plain[2][path]))
        seen = {"attn_mask": torch.arange(len(path)) <= own[:, None]} if index else {"is_causal": True}
        expected = scaled_dot_product_attention(*by_head, **seen, scale=0.5, enable_gqa=True)[0].transpose(0, 1)
        expected.backward(pull[path[own]].float())
        assert_close(output.detach().cpu()[path[own]].float(), expected.detach(), 1e-2)
    for actual, tensor in zip(gradients, plain, strict=True):
        assert_close(actual.float().cpu(), tensor.grad, 2e-2)


def test_logits_are_not_rounded_before_the_softmax(gpu, monkeypatch):
    monkeypatch.setattr("rljob_worker.modeling.head.CHUNK_LOGITS", CHUNK_LOGITS // 4096)
    check_leaves(gpu, torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 64, generator=generator).bfloat16() for rows in (50, 1000))
    plain = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    distribution = (plain[0] @ plain[1].T).log_softmax(-1)
    expected, targets = distribution.max(-1)
    ours = [tensor.to(gpu).requires_grad_() for tensor in (hidden, weight)]
    logprobs = language_outputs(*ours, targets.to(gpu), 1.0, Wants()).logprobs
    expected.sum().backward(), logprobs.sum().backward()

    torch.testing.assert_close(logprobs.double().cpu(), expected, atol=1e-4, rtol=0)
    for actual, tensor in zip(ours, plain, strict=True):
        assert_close(actual.grad.double().cpu(), tensor.grad, 1e-2)


def test_a_batch_on_the_device_gives_the_same_selection(gpu):
    batch = batch_of(step_groups()[0])
    actual, expected = batch.to(gpu).select([4, 0, 2]), batch.select([4, 0, 2])
    assert actual.tokens.is_cuda
    for name in ("tokens", "loss_mask", "lengths", "groups", "per_token", "per_sequence", "loss_lengths"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), check_device=False)


def test_an_offloaded_model_frees_the_gpu_and_comes_back_the_same(tmp_path, ranks):
    engine, batch = Case().engine(ranks, tiny_model(tmp_path), trained=False), batch_of(step_groups()[0])
    before = engine.forward(batch).logprobs
    engine.offload()
    assert {tensor.untyped_storage().nbytes() for tensor in engine._device_tensors()} == {0}
    assert torch.equal(engine.forward(batch).logprobs, before)
