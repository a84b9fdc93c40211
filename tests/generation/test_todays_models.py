"""Mixtures of experts and models that see images, on the real vLLM and SGLang. Each server starts once."""

import itertools
import json
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch
import transformers

from rljob_api.errors import UserError
from rljob_worker.core.records import Image
from rljob_worker.generation.base import Request, Sampling
from rljob_worker.modeling.loading import load_tokenizer, named_weights
from rljob_worker.modeling.processor import load_processor, pixel_inputs
from rljob_worker.replicas.stored_form import for_servers
from tests.rollouts.jobs import grpo_spec
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import run_job
from tests.support.servers.environments import generation_for
from tests.support.servers.running import Fleet, Server, server_spec
from tests.support.tiny import plain_model, tiny_model
from tests.support.vision import picture, plain_inputs, plain_vision_model, tiny_vision_model

pytestmark = pytest.mark.slow

# Longer than a cache block, so that a prefix cache has something to keep.
PROMPT = tuple(range(10, 160))
SHAPE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05, "max_position_embeddings": 1024}
# Its first layer is dense, and it has shared experts. With over ten, the order of names is not that of numbers.
EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}


class Rig:
    def __init__(self, spec, server, fleet, folders, sees_images):
        self.server, self.fleet, self.folder, self.models = server, fleet, folders[0], {}
        self._spec, self._folders, self._sees_images, self._steps = spec, folders, sees_images, itertools.count()

    def next_release(self):
        """From the weights as an engine holds them, fused and under their names in memory."""
        step = next(self._steps)
        model = (plain_vision_model if self._sees_images else plain_model)(self._folders[step % 2])
        self.models[step] = model
        weights = for_servers(self._spec, self.folder, lambda: named_weights(model), self._sees_images)
        return self.fleet.spool(self.folder, step, weights=weights())

    def update(self):
        self.fleet.publish(self.next_release())

    def result(self, running):
        wait_for(lambda: running.done() or not self.server.process.is_alive(), "the samples", 600, interval=0.01)
        assert running.done(), self.server.failure()
        return running.result()

    def run(self, request, count=1):
        """Checked samples."""
        completions = self.result(self.fleet.start([replace(request, seed=seed) for seed in range(count)]))
        for completion in completions:
            assert set(completion.versions) == {max(self.models)}
            self.check(request, completion)
        return completions

    @torch.no_grad()
    def check(self, request, completion, tolerance=1e-4):
        """A token's log-probability, and the experts that led to it, are those of the version that it names."""
        tokens, start = torch.tensor([*request.prompt, *completion.token_ids]), len(request.prompt) - 1
        versions = torch.tensor([completion.versions[0]] * start + completion.versions)
        for step in set(completion.versions):
            logits, experts = self._forward(self.models[step], tokens, request.images)
            expected = (logits / (request.sampling.temperature or 1)).log_softmax(-1).gather(1, tokens[1:, None])
            own = versions == step
            found = torch.tensor(completion.logprobs)[own[start:]]
            torch.testing.assert_close(found, expected[start:, 0][own[start:]], atol=tolerance, rtol=0)
            if request.experts_from is None:
                assert not completion.experts
                continue
            experts, own = torch.stack(experts, 1)[request.experts_from : -1], own[request.experts_from :]
            found = torch.tensor(completion.experts).view(experts.shape)
            assert found[own].sort().values.tolist() == experts[own].sort().values.tolist()

    def _forward(self, model, tokens, images):
        chosen, inputs = [], pixel_inputs(load_processor(self.folder), images) if images else {}
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (tokens[None] == model.config.image_token_id).int()
        blocks = [module for name, module in model.named_modules() if name.endswith(".experts")]
        hooks = [block.register_forward_pre_hook(lambda _, given: chosen.append(given[1])) for block in blocks]
        logits = model(input_ids=tokens[None], **inputs).logits[0, :-1]
        for hook in hooks:
            hook.remove()
        return logits, chosen


@contextmanager
def started(backend, folder, models, sees_images=False, **fields):
    spec = server_spec(f"{backend}.d1+d1", generation=generation_for(backend), **fields)
    with closing(Server(spec, folder)) as server, closing(Fleet([server.address], folder)) as fleet:
        rig = Rig(spec, server, fleet, models, sees_images)
        rig.update()
        wait_for(lambda: fleet.members.started() or fleet.warnings, "the backend to start", 800)
        assert not fleet.warnings
        yield rig


class TestExperts:
    @pytest.fixture(scope="class", params=["vllm", "sglang"])
    @staticmethod
    def rig(request, tmp_path_factory):
        folder = tmp_path_factory.mktemp("experts")
        settings = {"tied": False, "layers": 3, **SHAPE, **EXPERTS}
        models = [tiny_model(folder / str(seed), "glm4_moe", seed=seed, **settings) for seed in range(2)]
        fields = {"algorithm": {"name": "grpo", "routingReplay": True}, "sampling": {"stop": ["x"]}}
        with started(request.param, folder, models, **fields) as rig:
            yield rig

    def test_logprobs_and_experts_are_the_trainers_before_and_after_an_update(self, rig):
        for _ in ("before an update", "after it"):
            for _ in ("from an empty cache", "with the prompt in it"):
                completions = rig.run(Request(PROMPT, 0, Sampling(6, temperature=0.7), experts_from=0), count=2)
                assert [len(each.experts) for each in completions] == [(len(PROMPT) + 5) * 2 * 2] * 2
            rig.update()

    def test_a_later_turn_gets_only_the_experts_that_it_lacks(self, rig):
        (first,) = rig.run(Request(PROMPT, 0, Sampling(4), keep=True, experts_from=0))
        prompt = (*PROMPT, *first.token_ids, 20, 21, 22)
        (second,) = rig.run(Request(prompt, 0, Sampling(1), keep=True, experts_from=len(PROMPT) + 3))
        assert len(second.experts) == 4 * 2 * 2
        assert rig.run(Request(prompt, 0, Sampling(2)))[0].experts == []

    def test_a_sample_that_stops_has_no_experts_beyond_its_tokens(self, rig):
        request = Request(PROMPT, 0, Sampling(16), experts_from=0)
        tokens, decode = rig.run(request)[0].token_ids, load_tokenizer(rig.folder).decode
        end = next(n for n in range(2, 13) if len(text := decode(tokens[n])) == 1 and text.isascii())
        for ending in ({"stop_token_ids": (tokens[end],)}, {"stop": (decode(tokens[end]),)}):
            (stopped,) = rig.run(replace(request, sampling=Sampling(500, **ending)))
            assert (stopped.token_ids, stopped.finish) == (tokens[: tokens.index(tokens[end]) + 1], "stop")

    def test_an_interrupted_sample_keeps_the_experts_that_each_version_chose(self, rig):
        request, release = Request(PROMPT, 0, Sampling(100), experts_from=0), rig.next_release()
        running = rig.fleet.start([request, replace(request, seed=1)])
        wait_for(lambda: rig.server.metric("running_samples") == 2, "the samples to start", interval=0.01)
        rig.fleet.generate([Request(PROMPT, 9, Sampling(3))])  # by now the others have tokens too
        rig.fleet.publish(release)
        for completion in rig.result(running):
            assert set(completion.versions) == {release.version.step - 1, release.version.step}
            rig.check(request, completion)


def vision_model(folder, kind, seed):
    if kind != "qwen2_5_vl":
        return tiny_vision_model(folder, kind, seed, **SHAPE)
    # SGLang takes patches of any other size than the published models' for finished embeddings.
    config = transformers.AutoConfig.from_pretrained(tiny_vision_model(folder, kind))
    config.vision_config.patch_size, config.vision_config.window_size = 14, 56
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    file, sizes = folder / "preprocessor_config.json", {"shortest_edge": 28**2, "longest_edge": 112**2}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"patch_size": 14, "size": sizes}))
    return folder


class TestImages:
    @pytest.fixture(scope="class", params=[("vllm", "idefics3"), ("sglang", "qwen2_5_vl")], ids="-".join)
    @staticmethod
    def rig(request, tmp_path_factory):
        (backend, kind), folder = request.param, tmp_path_factory.mktemp("images")
        models = [vision_model(folder / str(seed), kind, seed) for seed in range(2)]
        with started(backend, folder, models, sees_images=True) as rig:
            yield rig

    def asking(self, rig, images, *sampling, **settings):
        prompt = plain_inputs(rig.folder, images, "What is here? " * 9)["input_ids"][0].tolist()
        return Request(prompt, 0, Sampling(*sampling, **settings), images=tuple(images))

    def test_logprobs_are_the_trainers_before_and_after_an_update(self, rig):
        # The first two have the same tokens, and a cache must tell them apart.
        sets = [picture(56, 56)], [picture(56, 56, seed=1)], [picture(56, 28), picture(56, 56)], []
        for _ in ("before an update", "after it"):
            for images in sets:
                assert [len(each.token_ids) for each in rig.run(self.asking(rig, images, 6), count=2)] == [6, 6]
            rig.update()

    def test_the_placeholder_is_never_drawn_and_still_counts_in_the_logprobs(self, rig):
        # Among some 270 tokens, it would come about eight times.
        completions = rig.run(self.asking(rig, [picture(56, 56)], 70, temperature=2.0), count=32)
        assert {len(each.token_ids) for each in completions} == {70}
        assert not any(rig.models[0].config.image_token_id in each.token_ids for each in completions)

    def test_images_that_do_not_fit_their_prompt_are_refused_and_harm_nothing(self, rig):
        request = self.asking(rig, [picture(56, 56)], 2)
        for images, cause in (((picture(56, 28),), "processor"), ((Image(b"no image"),), "cannot be read")):
            with pytest.raises(UserError, match=cause):
                rig.run(replace(request, images=images))
        rig.run(request)


@pytest.mark.parametrize("allocation", ["d1", "sglang.d1+d1"], ids=["shared", "decoupled"])
def test_a_job_trains_on_the_experts_that_a_server_chose(tmp_path, allocation):
    spec = grpo_spec(tmp_path, allocation, generation=generation_for("sglang"), steps=3)
    spec["algorithm"]["routingReplay"] = True
    settings = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32, **SHAPE}
    spec["models"]["actor"]["path"] = tiny_model(tmp_path / "moe", "qwen3_moe", tied=False, chat=False, **settings)
    metrics = run_job(spec, tmp_path).metrics
    assert [line["step"] for line in metrics] == [1, 2, 3]
    for line in metrics:
        assert line["grad_norm"] > 0 and line["logprob_mismatch"] < 1e-4 and line["experts/disagreement"] < 0.01
