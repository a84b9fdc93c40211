"""The built-in generator in bfloat16, replaying graphs, against plain float32 on the CPU."""

from dataclasses import replace

import pytest
import torch

from rljob_worker.core.batch import Batch
from rljob_worker.modeling.loading import named_weights
from tests.engines.cases import TEMPERATURE, WANTS, Case, batch_of, loss_of, step_groups
from tests.generation.test_builtin import PROMPTS, SAMPLING, assert_logprobs_are_plain, generate
from tests.generation.test_prefixes import assert_plain, play_all, tokens
from tests.gpu.generating import gpu_decoder
from tests.support.tiny import completed, plain_model, tiny_model

pytestmark = pytest.mark.gpu

TOLERANCE = 0.1


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 4}), ("gpt2", {})],
)
def test_logprobs_equal_the_plain_models(tmp_path, gpu, architecture, settings):
    groups = generate(gpu_decoder(tiny_model(tmp_path, architecture, **settings), gpu, cache_tokens=1024))
    assert {completion.finish for group in groups for completion in group} == {"stop", "length"}
    assert_logprobs_are_plain(tmp_path, groups, tolerance=TOLERANCE)


@pytest.mark.parametrize("window", [None, 12])
def test_turns_on_a_kept_prefix_equal_the_plain_models(tmp_path, gpu, window):
    decoder = gpu_decoder(tiny_model(tmp_path, "mistral", sliding_window=window), gpu)
    turns = play_all(decoder, [tokens(70, 0)] * 3 + [tokens(9, 1)], turns=4, pause=7)
    assert decoder.prefilled_tokens < 70 + 9 + len(turns) * 10
    assert_plain(tmp_path, turns, TOLERANCE)


@pytest.mark.parametrize("unload", [False, True])
def test_graphs_see_new_weights_and_a_grown_cache(tmp_path, gpu, unload):
    decoder = gpu_decoder(tiny_model(tmp_path / "old"), gpu)
    for prompts in (PROMPTS[:1], PROMPTS):
        generate(decoder, prompts)
    if unload:
        decoder.unload()
    decoder.load_weights(named_weights(plain_model(tiny_model(tmp_path / "new", seed=1))), 1)
    groups = generate(decoder, sampling=replace(SAMPLING, top_p=0.8))
    assert_logprobs_are_plain(tmp_path / "new", groups, tolerance=TOLERANCE)


def test_an_adapter_too_small_to_merge_reaches_the_generator(tmp_path, ranks):
    folder = tiny_model(tmp_path, "qwen2")
    engine = Case(settings={"lora": {"rank": 4}}).engine(ranks, folder)
    decoder = gpu_decoder(folder, ranks.device)

    def gap():
        decoder.load_weights(engine.weights(decoder.wants_adapters_apart), 1)
        completions = generate(decoder, PROMPTS[:1], replace(SAMPLING, temperature=TEMPERATURE))[0]
        batch = Batch.of([[completed(PROMPTS[0], each.token_ids) for each in completions]])
        sampled = torch.tensor([logprob for each in completions for logprob in each.logprobs])
        with engine.adapters_off():
            base = engine.forward(batch).logprobs
        return (sampled - engine.forward(batch).logprobs).abs().max(), (sampled - base).abs().max()

    engine.train_batch(batch_of(step_groups()[0]), loss_of, 1e-6, WANTS)
    gap()
    assert decoder._model.module.model.layers[0].mlp.down_proj._adapters[1].float().abs().max() > 0
    engine.train_batch(batch_of(step_groups()[0]), loss_of, 3e-2, WANTS)
    to_adapted, to_base = gap()
    assert to_adapted < TOLERANCE < to_base / 3
