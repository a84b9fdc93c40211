"""Images in packs and in the generator, against transformers' own forward on the processor's own inputs."""

import asyncio

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

from rljob_worker.core.batch import Batch
from rljob_worker.generation.base import Request, Sampling
from rljob_worker.generation.builtin.decoder import Decoder
from rljob_worker.generation.builtin.generator import BuiltinGenerator
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.modeling.image_fitness import sight_of
from rljob_worker.modeling.loading import load_config, load_tokenizer, named_weights
from rljob_worker.modeling.packing import pack
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import TEMPERATURE, Case, require, step_groups, train, weights_of
from tests.support.ranks import run_ranks
from tests.support.vision import ARCHITECTURES, picture, plain_inputs, plain_vision_model, shown, tiny_vision_model

ONE, SAME_SIZE, TALL = picture(seed=1), picture(seed=2), picture(16, 32, seed=3)
PROMPTS = [([ONE], "What?"), ([SAME_SIZE], "What?"), ([ONE], "Where?"), ([TALL, ONE], "Which?"), ([], "Why?")]
QUICK = ("idefics3", "qwen3_5", "gemma3")
ENDINGS = [[40, 41, 42], [40, 50]]


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ARCHITECTURES],
)
def folder(request, tmp_path_factory):
    return tiny_vision_model(tmp_path_factory.mktemp(request.param), request.param)


def plain_logprobs(model, folder, images, question, ending):
    inputs, ending = plain_inputs(folder, images, question), torch.tensor([list(ending)])
    inputs.pop("attention_mask")
    inputs.update({name: pad(inputs[name], (0, ending.numel())) for name in inputs if name.endswith("type_ids")})
    inputs["input_ids"] = torch.cat([inputs["input_ids"], ending], 1)
    logits = model(**inputs, use_cache=False).logits[0, -ending.numel() - 1 : -1] / TEMPERATURE
    return logits.log_softmax(-1).gather(1, ending.T)[:, 0]


def batch_of(folder, prompts=PROMPTS):
    return Batch.of([[shown(folder, *prompt, ending) for ending in ENDINGS] for prompt in prompts])


def trained(folder, max_tokens, **settings):
    case = Case(settings={"optimizer": {"beta1": 0.0, "maxGradNorm": 0}} | settings)
    engine = case.engine(Ranks(), folder, max_tokens=max_tokens, sees_images=True)
    result = engine.train_batch(batch_of(folder), lambda _, outputs: outputs.logprobs.sum(), 0.0)
    means = {key.removeprefix("exp_avg."): mean for key, mean in engine.state().items() if key.startswith("exp_avg.")}
    return result.outputs.logprobs, means


@pytest.mark.parametrize(("max_tokens", "frozen"), [(1000, False), (1, True)])
def test_logprobs_and_gradients_equal_the_plain_ones(folder, max_tokens, frozen):
    plain = plain_vision_model(folder)
    expected = torch.cat([plain_logprobs(plain, folder, *prompt, ending) for prompt in PROMPTS for ending in ENDINGS])
    expected.sum().backward()
    logprobs, gradients = trained(folder, max_tokens, freezeVision=frozen)

    assert (expected[:5] - expected[5:10]).abs().min() > 1e-4, "the model does not look at the images"
    assert_close(logprobs, expected, atol=2e-5, rtol=1e-5)
    is_text = ("language_model", "text_model", "lm_head")
    wanted = {name: w for name, w in plain.named_parameters() if not frozen or any(part in name for part in is_text)}
    wanted = {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in wanted.items()}
    assert_close(gradients, wanted, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("backend", ["hf", pytest.param("deepspeed", marks=pytest.mark.slow)])
def test_a_job_without_images_leaves_the_tower_alone(tmp_path, backend):
    require(backend)
    before, after = run_ranks(1, weights_around_a_step, backend, tiny_vision_model(tmp_path, "gemma3"))[0]
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        name for name in before if "language_model" in name
    }


def weights_around_a_step(ranks, backend, folder):
    engine = Case(backend).engine(ranks, folder)
    before = weights_of(engine)
    train(engine, step_groups()[0])
    engine.load_state(engine.state())
    return before, weights_of(engine)


def test_equal_images_stand_in_a_pack_once(folder):
    sight = sight_of(plain_vision_model(folder), folder)

    def placeholders(prompts):
        return int((pack(batch_of(folder, prompts), "language", sight=sight).tokens == sight.placeholder).sum())

    one = shown(folder, *PROMPTS[0]).ids.count(sight.placeholder)
    assert (placeholders([PROMPTS[0], PROMPTS[2]]), placeholders(PROMPTS[:3])) == (one, 2 * one)


def test_the_generator_sees_the_same_and_never_asks_for_another_image(folder):
    plain, config = plain_vision_model(folder), load_config(folder)
    head = plain.get_output_embeddings()
    head.weight.data[config.image_token_id] *= 20  # so that it would often be drawn
    model = GenerationModel(config, torch.float32, torch.device("cpu"), processor_in=folder)
    decoder = Decoder(model, load_tokenizer(folder), 4096, 100)
    decoder.load_weights(named_weights(plain), 0)
    generator = BuiltinGenerator(decoder)

    def group(images, question, keep):
        ids = shown(folder, images, question).ids
        return generator.generate([Request(ids, n, Sampling(5, TEMPERATURE), (), keep, tuple(images)) for n in (0, 1)])

    async def run(keep):
        return await asyncio.gather(*(group(*prompt, keep) for prompt in PROMPTS))

    for keep in (False, True):
        for prompt, completions in zip(PROMPTS, asyncio.run(run(keep)), strict=True):
            for completion in completions:
                assert config.image_token_id not in completion.token_ids
                expected = plain_logprobs(plain, folder, *prompt, completion.token_ids)
                assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=1e-5)
