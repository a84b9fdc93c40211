"""One suite for every backend behind the generation server. Each starts once, and all checks go through it."""

import itertools
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from rljob_api.errors import UserError
from rljob_worker.generation.base import Request, Sampling
from tests.support.cluster.waiting import wait_for
from tests.support.servers.environments import generation_for
from tests.support.servers.running import Fleet, Server, server_spec
from tests.support.tiny import EOS, VOCABULARY, completed, plain_logprobs, plain_model, tiny_model, tiny_tokenizer

# Longer than a cache block, so that a prefix cache has something to keep.
PROMPT = tuple(range(10, 160))
CONTEXT = 1024


class Rig:
    def __init__(self, backend, server, fleet, folders):
        self.backend, self.server, self.fleet, self._folders = backend, server, fleet, folders
        self.models = {}  # by step
        self._steps = itertools.count()

    def next_release(self):
        step = next(self._steps)
        folder = self._folders[step % len(self._folders)]
        self.models[step] = plain_model(folder)
        return self.fleet.spool(folder, step)

    def update(self):
        self.fleet.publish(self.next_release())

    def sample(self, count=4, prompt=PROMPT, max_new_tokens=12, **sampling):
        requests = [Request(prompt, seed, Sampling(max_new_tokens, **sampling)) for seed in range(count)]
        return self.result(self.fleet.start(requests))

    def result(self, running):
        wait_for(lambda: running.done() or not self.server.process.is_alive(), "the samples", 600, interval=0.01)
        assert running.done(), self.server.failure()
        return running.result()

    @torch.no_grad()
    def assert_logprobs(self, completion, temperature=1.0, prompt=PROMPT):
        """Each token's is that of the version it names."""
        sequence, versions = completed(prompt, completion.token_ids), torch.tensor(completion.versions)
        for step in set(completion.versions):
            expected = plain_logprobs(self.models[step], sequence, temperature)[versions == step]
            torch.testing.assert_close(torch.tensor(completion.logprobs)[versions == step], expected, atol=1e-4, rtol=0)

    @torch.no_grad()
    def distributions(self, completion, temperature):
        logits = self.models[completion.versions[0]](torch.tensor([[*PROMPT, *completion.token_ids]])).logits
        return (logits[0, len(PROMPT) - 1 : -1] / temperature).softmax(-1)


@pytest.fixture(
    scope="module",
    params=["hf.d1", *(pytest.param(name, marks=pytest.mark.slow) for name in ("hf.d1m2", "vllm.d1", "sglang.d1"))],
)
def rig(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    shape = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05, "max_position_embeddings": CONTEXT}
    models = [tiny_model(folder / str(seed), seed=seed, **shape) for seed in range(2)]
    generation = generation_for(request.param.partition(".")[0])
    spec = server_spec(f"{request.param}+d1", generation=generation, sampling={"topP": 0.9, "stop": ["x"]})
    with closing(Server(spec, folder)) as server, closing(Fleet([server.address], folder)) as fleet:
        rig = Rig(generation["backend"], server, fleet, models)
        rig.update()
        wait_for(lambda: fleet.members.started() or fleet.warnings, "the backend to start", 800)
        assert not fleet.warnings
        yield rig


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0.7}, {"temperature": 0.7, "top_p": 0.5}, {"temperature": 1.3, "top_k": 5}],
    ids=str,
)
def test_logprobs_are_after_temperature_and_before_truncation(rig, sampling):
    for _ in ("before an update", "after it"):
        completions = rig.sample(**sampling)
        for completion in completions:
            assert completion.finish == "length"
            assert completion.versions == [max(rig.models)] * 12
            rig.assert_logprobs(completion, sampling.get("temperature", 1.0))
        rig.update()


def test_turns_on_a_kept_prefix_have_the_weights_in_service(rig):
    prompt, turn = list(PROMPT), rig.fleet.new_turn()
    for number in range(6):
        (completion,) = rig.result(rig.fleet.start([Request(prompt, 0, Sampling(12), keep=True)], turn))
        assert completion.versions == [max(rig.models)] * 12
        rig.assert_logprobs(completion, prompt=prompt)
        prompt = [*prompt, *completion.token_ids, *PROMPT[: 9 * number]]
        if number == 3:
            rig.update()


def test_top_k_and_top_p_keep_to_the_likeliest_tokens(rig):
    def ranks_and_mass_above(**sampling):
        completions = rig.sample(8, temperature=0.7, **sampling)
        probabilities = torch.cat([rig.distributions(completion, 0.7) for completion in completions])
        chosen = torch.tensor([token for completion in completions for token in completion.token_ids])
        above = probabilities > probabilities.gather(1, chosen[:, None])
        return set(above.sum(1).tolist()), float((probabilities * above).sum(1).max())

    assert ranks_and_mass_above(top_k=3)[0] == {0, 1, 2}
    assert 0.2 < ranks_and_mass_above(top_p=0.3)[1] < 0.3
    assert ranks_and_mass_above()[1] > 0.8


def test_temperature_zero_takes_the_likeliest_token(rig):
    (completion,) = rig.sample(1, temperature=0)
    assert completion.token_ids == rig.distributions(completion, 1).argmax(-1).tolist()
    rig.assert_logprobs(completion)


def test_a_seed_decides_its_sample_whatever_else_runs(rig):
    together = [completion.token_ids for completion in rig.sample(4)]
    assert len(set(map(tuple, together))) == 4
    assert rig.sample(1)[0].token_ids == together[0]


def test_a_stop_token_ends_a_sample_and_is_kept(rig):
    tokens = rig.sample(1)[0].token_ids
    (stopped,) = rig.sample(1, stop_token_ids=(tokens[5],))
    assert (stopped.token_ids, stopped.finish) == (tokens[: tokens.index(tokens[5]) + 1], "stop")


def test_a_stop_string_ends_a_sample_with_the_token_that_completes_it(rig):
    decode = tiny_tokenizer().decode
    samples = [completion.token_ids for completion in rig.sample(4, max_new_tokens=40)]
    pairs = (decode(tokens[n : n + 2]) for tokens in samples for n in range(3, 38))
    stop = next(text for text in pairs if len(text) == 2 and text.isascii())
    for tokens, completion in zip(samples, rig.sample(4, max_new_tokens=40, stop=(stop,)), strict=True):
        end = next((n for n in range(1, 41) if stop in decode(tokens[:n])), None)
        assert (completion.token_ids, completion.finish) == (tokens[:end], "stop" if end else "length")


def test_only_the_requests_stop_tokens_count(rig):
    completions = rig.sample(32, max_new_tokens=50, temperature=2.0)
    assert any(EOS in completion.token_ids[:-1] for completion in completions)
    assert {len(completion.token_ids) for completion in completions} == {50}


def test_a_sample_is_cut_off_at_the_end_of_the_context(rig):
    (completion,) = rig.sample(1, prompt=(20,) * (CONTEXT - 2), max_new_tokens=50)
    assert (len(completion.token_ids), completion.finish) == (2, "length")


def test_requests_in_flight_go_on_under_the_new_weights(rig):
    length = 800 if rig.backend == "hf" else 200  # it must outlast a transfer
    sampling, release = Sampling(length, temperature=0.7), rig.next_release()
    running = rig.fleet.start([Request(PROMPT, seed, sampling) for seed in range(4)])
    wait_for(lambda: rig.server.metric("running_samples") == 4, "the samples to start", interval=0.01)
    rig.fleet.generate([Request(PROMPT, 9, replace(sampling, max_new_tokens=3))])  # by now the others have tokens too
    rig.fleet.publish(release)
    step = release.version.step
    for completion in rig.result(running):
        assert len(completion.token_ids) == length
        assert completion.versions == sorted(completion.versions)
        assert set(completion.versions) == {step - 1, step}
        rig.assert_logprobs(completion, 0.7)


@pytest.mark.parametrize(
    ("prompt", "cause"), [((), "empty"), ((VOCABULARY,), "vocabulary"), ((20,) * CONTEXT, "no room")], ids=range(3)
)
def test_a_request_that_cannot_run_is_refused_and_harms_nothing(rig, prompt, cause):
    with pytest.raises(UserError, match=cause):
        rig.sample(1, prompt=prompt)
    rig.assert_logprobs(rig.sample(1)[0])
