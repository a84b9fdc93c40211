"""Experts, sinks, latent attention, recurrent layers and images in bfloat16, against plain float32 on the CPU."""

import asyncio
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from rljob_worker.generation.base import Request, Sampling
from rljob_worker.generation.builtin.generator import BuiltinGenerator
from tests.engines.cases import TEMPERATURE, Case, assert_close, batch_of, step_groups
from tests.gpu.generating import gpu_decoder
from tests.modeling import test_images
from tests.modeling.architectures import ARCHITECTURES, WITH_EXPERTS
from tests.support.tiny import completed, plain_logprobs, plain_model, tiny_model
from tests.support.vision import plain_vision_model, tiny_vision_model

pytestmark = pytest.mark.gpu

TOLERANCE = 0.02
PROMPT = list(range(40, 52))


@pytest.fixture(scope="module", params=["gpt_oss", "deepseek_v3", "qwen3_5_text"])
def folder(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp(request.param), request.param, **ARCHITECTURES[request.param])


def test_the_generator_and_the_trainer_give_the_plain_logprobs(folder, ranks):
    plain = plain_model(folder)
    first = 0 if plain.config.model_type in WITH_EXPERTS else None
    requests = [Request(PROMPT, n, Sampling(5 + n, TEMPERATURE), experts_from=first) for n in range(3)]
    group = asyncio.run(BuiltinGenerator(gpu_decoder(folder, ranks.device)).generate(requests))
    sequences = [completed(PROMPT, each.token_ids) for each in group]
    batch = batch_of([sequences])
    if first is not None:
        rows = [torch.tensor(c.experts).view(len(s.ids) - 1, -1) for c, s in zip(group, sequences, strict=True)]
        batch = replace(batch, experts=torch.cat([pad(each, (0, 0, 0, 1), value=-1) for each in rows]).short())
    result = Case().engine(ranks, folder).train_batch(batch, lambda _, outputs: outputs.logprobs.sum(), 1e-3)

    expected = torch.cat([plain_logprobs(plain, sequence, TEMPERATURE) for sequence in sequences]).detach()
    assert_close(torch.tensor([logprob for each in group for logprob in each.logprobs]), expected, TOLERANCE)
    assert_close(result.outputs.logprobs, expected, TOLERANCE)
    assert result.updated and ("experts/disagreement" in result.metrics) == (first is not None)


def test_a_micro_batch_never_waits(folder, ranks, counting):
    settings = {"balancingCoefficient": 0.1} if plain_model(folder).config.model_type in WITH_EXPERTS else {}
    engine, batch = Case(settings=settings).engine(ranks, folder, max_tokens=100), batch_of(step_groups()[0])

    def train():
        return engine.train_batch(batch, lambda _, outputs: outputs.logprobs.sum(), 1e-3)

    train()
    with counting() as costs:
        assert train().updated
    assert [wait for wait in costs.waits if "_run" in wait] == []


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_vl"])
def test_images_give_the_plain_logprobs(tmp_path, ranks, architecture):
    plain = plain_vision_model(tiny_vision_model(tmp_path, architecture))
    cases = [(*prompt, ending) for prompt in test_images.PROMPTS for ending in test_images.ENDINGS]
    expected = torch.cat([test_images.plain_logprobs(plain, tmp_path, *case) for case in cases]).detach()
    engine = Case().engine(ranks, tmp_path, max_tokens=1000, sees_images=True)
    result = engine.train_batch(test_images.batch_of(tmp_path), lambda _, outputs: outputs.logprobs.sum(), 1e-3)
    assert_close(result.outputs.logprobs, expected, TOLERANCE)
    assert result.updated
