"""Every common architecture on the fast path, against transformers' own forward on one sequence at a time."""

from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

from rljob_api.spec import RLJobSpec
from rljob_worker.core.batch import Batch
from rljob_worker.generation.builtin.batched_runner import BatchedRunner
from rljob_worker.modeling.cpu.half_weights import HalfMatrices
from rljob_worker.modeling.fitness import fitness_of
from rljob_worker.modeling.loading import named_weights
from rljob_worker.modeling.packing import pack
from rljob_worker.replicas.export import Exporter
from rljob_worker.runtime.ranks import Ranks
from tests.algorithms.toy import weights_in
from tests.engines.cases import TEMPERATURE, Case, step_groups, train
from tests.generation.test_builtin import PROMPTS, assert_logprobs_are_plain, generate, make_decoder
from tests.generation.test_prefixes import assert_plain, play_all, tokens
from tests.modeling.architectures import ARCHITECTURES, WITH_EXPERTS, model_of
from tests.modeling.networks import network_of
from tests.modeling.test_network import GROUPS, SEQUENCES, gradients
from tests.support.runs.specs import SFT
from tests.support.tiny import completed, plain_logprobs, plain_model, tiny_model, tiny_tokenizer

SLOW = ("qwen3_5_moe_text", "granitemoehybrid", "mixtral", "lfm2", "olmo2", "smollm3")


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in ARCHITECTURES],
)
def folder(request, tmp_path_factory):
    return model_of(tmp_path_factory.mktemp(request.param), request.param)


def test_packed_logprobs_and_gradients_equal_the_plain_ones(folder):
    plain, network = plain_model(folder), network_of(folder, temperature=0.7)
    expected = torch.cat([plain_logprobs(plain, sequence, 0.7) for sequence in SEQUENCES])
    logprobs = network(pack(Batch.of(GROUPS), "language")).logprobs
    weights = torch.linspace(-1, 2, len(expected))
    (expected * weights).sum().backward()
    (logprobs * weights).sum().backward()

    assert network.packs
    assert fitness_of(plain.config).routes or plain.config.model_type not in WITH_EXPERTS
    assert_close(logprobs, expected, atol=2e-5, rtol=1e-5)
    assert_close(gradients(network.model), gradients(plain), atol=2e-4, rtol=1e-4)


@torch.no_grad()
def test_a_changed_neighbour_changes_nothing(folder):
    network, watched = network_of(folder), completed([9, 10, 11], [42, 13, 14])

    def beside(n):
        groups = [[completed([8, n], [n, n])], [completed([9, 10, 11], [n, n, n]), watched]]
        return network(pack(Batch.of(groups), "language")).logprobs

    first, second = beside(20), beside(30)
    assert (first[:5] != second[:5]).all()
    # An expert's product is rounded according to how many tokens it gets.
    assert_close(first[5:], second[5:], atol=2e-6 if fitness_of(network.model.config).routes else 0, rtol=0)


def test_the_generator_batches_and_agrees_with_the_trainer(folder):
    engine = Case().engine(Ranks(), folder, max_tokens=64)
    train(engine, step_groups()[0])
    decoder = make_decoder(folder, cache_tokens=200)
    decoder.load_weights(engine.weights(), 1)
    groups = generate(decoder)
    sequences = [[completed(p, each.token_ids) for each in group] for p, group in zip(PROMPTS, groups, strict=True)]
    sampled = torch.tensor([logprob for group in groups for each in group for logprob in each.logprobs])

    assert isinstance(decoder._runner, BatchedRunner)
    assert_close(sampled, engine.forward(Batch.of(sequences)).logprobs, atol=1e-4, rtol=0)


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="this torch has no FBGEMM")
@pytest.mark.parametrize("architecture", ["granitemoe", "gpt_oss"])
def test_experts_that_fit_in_16_bits_are_packed_once_and_follow_every_change(tmp_path, architecture):
    model = plain_model(model_of(tmp_path, architecture))
    decoder, stacks = make_decoder(tmp_path), [p for name, p in model.named_parameters() if p.ndim == 3]

    def packings_for_a_turn():
        decoder.unload()
        with mock.patch.object(HalfMatrices, "__init__", autospec=True, side_effect=HalfMatrices.__init__) as packing:
            decoder.load_weights(named_weights(model), 0)
        model.save_pretrained(tmp_path)
        assert_logprobs_are_plain(tmp_path, generate(decoder), tolerance=2e-5)
        return packing.call_count

    assert packings_for_a_turn() == 0
    for stack in stacks:
        stack.data = stack.bfloat16().float()
    assert packings_for_a_turn() == len(stacks)
    assert packings_for_a_turn() == 0
    stacks[0].data[-1] *= -1
    assert packings_for_a_turn() == 1
    stacks[0].data[-1] *= 1.0003  # which float16 would mostly round away
    assert packings_for_a_turn() == 0


def test_episodes_at_their_own_pace_equal_the_plain_model(folder):
    prompts = [tokens(21, 0) + tokens(length, length) for length in (0, 0, 11)]
    assert_plain(folder, play_all(make_decoder(folder), prompts, turns=3, pause=7))


def test_the_export_loads_whole_under_the_inputs_names(folder, tmp_path):
    engine = Case().engine(Ranks(), folder)
    train(engine, step_groups()[0])
    spec = RLJobSpec.model_validate(SFT | {"models": {"actor": {"path": str(folder)}}})
    Exporter(spec, folder, tiny_tokenizer(), (), pytest.fail, Ranks()).write(tmp_path, engine.pieces)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)

    assert not any(report.values())
    assert {k: v.shape for k, v in weights_in(tmp_path).items()} == {k: v.shape for k, v in weights_in(folder).items()}
    expected = torch.cat([plain_logprobs(model, sequence, TEMPERATURE) for sequence in SEQUENCES])
    assert_close(engine.forward(Batch.of(GROUPS)).logprobs, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("architecture", "settings", "problem"),
    [
        ("gemma2", {}, "caps"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "is off"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "is off"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "longest"),
        ("diffllama", {}, "twice"),
    ],
)
def test_what_would_come_out_wrong_is_not_packed(tmp_path, architecture, settings, problem):
    assert problem in fitness_of(plain_model(tiny_model(tmp_path, architecture, **settings)).config).problem
