"""What would leave a GPU idle, counted on the pretend device."""

import pytest
import torch

from rljob_worker.checkpoints.snapshot import snapshot
from rljob_worker.generation.base import Request, Sampling
from rljob_worker.modeling.loading import named_weights
from tests.algorithms.steps import rollouts_of, step_spec, train_step
from tests.engines.cases import Case
from tests.generation.test_prefixes import after, ask
from tests.gpu.generating import gpu_decoder
from tests.support.tiny import plain_model, tiny_model

pytestmark = pytest.mark.gpu

PAIRS = {"shapes": [(70, 3, 9), (7, 6, 2), (3, 5, 5)], "rewards": [[1.0, 0.0]] * 3}


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("actor"), chat=False)


@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "grpo", "klCoefficient": 0.1, "entropyCoefficient": 0.1, "ratioLevel": "sequence"},
        {"name": "ppo", "importanceCorrection": "always"},
        {"name": "onlineDpo"},
        {"name": "sft"},
    ],
    ids=lambda algorithm: algorithm["name"],
)
def test_a_micro_batch_never_waits(algorithm, actor, ranks, counting):
    spec = step_spec(actor, algorithm)
    train_step(ranks, spec, rollouts_of(actor, **PAIRS)[1])  # in which each compiled variant is checked
    with counting() as costs:
        step = train_step(ranks, spec, rollouts_of(actor, **PAIRS)[1])
    assert step.metrics["updates"] > 0
    assert sum(name == "_flash_attention_backward" for name, *_ in costs.launches) >= 4
    assert any("gather" in wait for wait in costs.waits), "the waits that end a call were not counted"
    assert [wait for wait in costs.waits if "_run" in wait] == []


def test_a_checkpoints_copy_is_only_queued(actor, ranks, counting):
    state = Case().engine(ranks, actor).state()
    with counting() as costs:
        copy = snapshot({"actor": state})
    assert costs.waits == [] and copy.copied
    torch.testing.assert_close(copy["actor"], state, check_device=False)


@pytest.mark.parametrize("top_p", [1, 0.99])
def test_a_token_takes_one_graph_and_one_wait_whatever_the_lengths(tmp_path, gpu, counting, top_p):
    decoder = gpu_decoder(tiny_model(tmp_path, layers=1), gpu, cache_tokens=4096)

    def decode_all():
        for ticket, (prompt, samples, longest) in enumerate([(3, 8, 40), (70, 8, 10), (17, 4, 25)]):
            requests = [Request((9,) * prompt, n, Sampling(longest - n, top_p=top_p)) for n in range(samples)]
            decoder.submit(ticket, requests)
        decoder.step()
        tokens, done = 0, {}
        with counting() as costs:
            while len(done) < 3:
                done, tokens = done | decoder.step(), tokens + 1
        return tokens, costs

    _, first = decode_all()
    decoder.load_weights(named_weights(plain_model(tmp_path)), 1)
    tokens, second = decode_all()
    names = [name for name, *_ in second.launches]

    assert 1 <= len(first.graphs) <= 4 and second.graphs == []
    assert tokens == len(second.waits) == names.count("graph") == 39
    assert "_flash_attention_forward" not in names and not {"sort", "topk"}.intersection(names)


def test_later_turns_are_read_together_with_one_wait(tmp_path, gpu, counting):
    decoder = gpu_decoder(tiny_model(tmp_path, layers=1), gpu)
    for _ in ("in which each compiled variant is checked", "counted"):
        decoder.interrupt()
        prompts = [after(ask(decoder, [token] * 40)[0]) for token in range(4)]
        for ticket, prompt in enumerate(prompts):
            decoder.submit(ticket, [Request(prompt, 0, Sampling(1), keep=True)])
        with counting() as costs:
            assert len(decoder.step()) == 4
    assert len(costs.waits) == [name for name, *_ in costs.launches].count("_flash_attention_forward") == 1
