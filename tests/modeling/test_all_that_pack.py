"""Whatever passes the check at start-up also trains and generates rightly, well past the lengths of that check."""

import asyncio
import json

import pytest
import torch
import transformers
from torch.testing import assert_close

from rljob_api.model_fit import ARCHITECTURES_FILE
from rljob_worker.core.batch import Batch
from rljob_worker.engines.blueprint import empty_model
from rljob_worker.generation.base import Request, Sampling
from rljob_worker.generation.builtin.decoder import Decoder
from rljob_worker.generation.builtin.generator import BuiltinGenerator
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.modeling.fitness import Twins, has_only_vision_class, representative, trial
from rljob_worker.modeling.loading import model_class, named_weights
from rljob_worker.modeling.network import Network
from rljob_worker.modeling.packing import pack
from tests.engines.cases import TEMPERATURE
from tests.support.tiny import completed, plain_logprobs, tiny_tokenizer

PACKED = [name for name, abilities in json.loads(ARCHITECTURES_FILE.read_text()).items() if "packed" in abilities]
PROMPTS = [[n % 60 for n in range(3, 73)], [5, 6, 7]]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", PACKED)
def test_a_miniature_generates_and_trains_as_transformers_computes(architecture):
    with trial():
        config = transformers.AutoConfig.for_model(architecture)
        kind = model_class("language", has_only_vision_class(config))
        plain, config = Twins(config, has_only_vision_class(config)).own, representative(config, kind)
    plain.tie_weights()
    plain.config.get_text_config().use_cache = False
    decoder = Decoder(GenerationModel(config, torch.float32, torch.device("cpu")), tiny_tokenizer(), 1024, 1024)
    decoder.load_weights(named_weights(plain), 0)
    requests = [Request(prompt, seed, Sampling(4, TEMPERATURE)) for prompt in PROMPTS for seed in (0, 1)]
    completions = asyncio.run(BuiltinGenerator(decoder).generate(requests))
    sequences = [completed(r.prompt, c.token_ids) for r, c in zip(requests, completions, strict=True)]
    model = empty_model(config, kind, trust_remote_code=False)
    model.load_state_dict(plain.state_dict(), assign=True)
    logprobs = Network(model, "language", TEMPERATURE)(pack(Batch.of([sequences]), "language")).logprobs
    logprobs.sum().backward()

    with torch.no_grad():
        expected = torch.cat([plain_logprobs(plain, sequence, TEMPERATURE) for sequence in sequences])
    assert all(weight.grad is None or weight.grad.isfinite().all() for weight in model.parameters())
    assert_close(logprobs, expected, atol=1e-3, rtol=1e-3)
    assert_close(torch.tensor([each for c in completions for each in c.logprobs]), expected, atol=1e-3, rtol=1e-3)
