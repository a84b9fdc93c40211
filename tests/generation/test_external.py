"""What goes to and comes from vLLM and SGLang, as far as that can be checked without starting them."""

import json

import msgpack
import numpy as np
import pytest
import yaml

from rljob_api.dimensions import Dimensions
from rljob_worker.generation.backend import InvalidRequest
from rljob_worker.generation.base import Request, Sampling
from rljob_worker.generation.external.dialect import Event
from rljob_worker.generation.external.images import Images
from rljob_worker.generation.external.sample import Sample
from rljob_worker.generation.limits import ModelLimits
from rljob_worker.generation.messages import Generate, from_body, to_body
from rljob_worker.modeling.processor import load_processor
from rljob_worker.weights.staging import Version
from tests.support.manifests import grpo_with, rljob
from tests.support.published import PUBLISHED
from tests.support.vision import ARCHITECTURES, picture, plain_inputs, tiny_vision_model

EXPERTS = PUBLISHED["Mixtral-8x7B"] | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
LIMITS = ModelLimits(100, 100, placeholder=3, stack=Dimensions.read(EXPERTS).stack, other_media=(4,))
ROW = [[0, 0], [5, 2]]  # a token's experts, as a server names them


def after_two_tokens(end, experts):
    sample = Sample("vllm", Request([7, 8], 0, Sampling(9), experts_from=0), LIMITS, 0, None)
    first = sample.begin_stream()
    sample.take(Event("id", [(20, -1.0), (21, -1.0)], end, experts and np.array(experts), None))
    return sample, first


@pytest.mark.parametrize(
    "experts", [None, [ROW] * 2, [[[0, 0], [0, 0]]] * 3, [[[0, 0], [1, 8]]] * 3, [1] * 13], ids=range(5)
)
def test_a_server_that_names_no_experts_or_impossible_ones_is_an_error(experts):
    assert list(after_two_tokens("done", [ROW] * 3)[0].completion.experts) == [5, 2] * 3
    with pytest.raises(InvalidRequest, match="routingReplay: vllm returned"):
        after_two_tokens("done", experts)


def test_tokens_whose_experts_an_abort_lost_are_sampled_again():
    sample, first = after_two_tokens("aborted", None)
    assert not sample.completion.token_ids and sample.begin_stream() == first


def test_a_placeholder_is_drawn_again_at_the_probabilities_of_the_whole_vocabulary():
    sample = Sample("vllm", Request([7, 8], 0, Sampling(9), images=(picture(),)), LIMITS, 0, None)
    first = sample.begin_stream()
    sample.take(Event("id", [(3, np.log(0.6)), (20, -1.0)], None, None, [7, 8]))
    again = sample.begin_stream()
    assert (again.tokens, again.count, again.barred) == ([7, 8], 1, (3,)) and again.seed != first.seed
    sample.take(Event("id", [(4, np.log(0.25))], "done", None, [7, 8]))
    assert sample.begin_stream().barred == (3, 4)
    sample.take(Event("id", [(21, np.log(0.5))], "done", None, [7, 8]))
    assert list(sample.completion.token_ids) == [21] and np.exp(sample.completion.logprobs) == pytest.approx([0.15])
    assert sample.begin_stream().barred == ()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind == "gemma3" else pytest.mark.slow) for kind in ARCHITECTURES]
)
def test_a_server_gets_the_prompt_as_it_was_before_the_processor(tmp_path, kind):
    folder, images = tiny_vision_model(tmp_path, kind), (picture(32, 16), picture(16, 32, seed=1))
    processor, prompt = load_processor(folder), plain_inputs(folder, images, "What?")["input_ids"][0].tolist()
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "What?"}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    shown = Images(folder, False, ModelLimits.read(folder).placeholder, only_repeats=False).show(
        Request(prompt, 0, Sampling(1), images=images)
    )
    assert shown.prompt == processor.tokenizer.encode(text, add_special_tokens=False)
    assert len(set(shown.images)) == 2


def test_a_call_holds_a_groups_image_once():
    shared, other = picture(64, 64), picture(8, 8)
    sets = [(shared,)] * 8 + [(other, shared), ()]
    body = to_body(
        Generate(oldest=Version(0, 0), requests=[Request([3], 0, Sampling(1), images=each) for each in sets])
    )
    assert body.count(shared.data) == 1
    assert [request.images for request in from_body(Generate, body).requests] == sets
    for images in ([], [1 << 40], None):
        with pytest.raises(ValueError, match="names an image"):
            from_body(Generate, msgpack.packb(msgpack.unpackb(body) | {"images": images}))


@pytest.mark.parametrize(
    ("fields", "cause"), [({"images": (picture(),)}, "no place"), ({"experts_from": 2}, "from position 2")]
)
def test_images_without_a_place_and_experts_beyond_the_prompt_are_refused(fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        LIMITS.check(Request([7, 8], 0, Sampling(1), **fields))


@pytest.mark.parametrize(
    ("overrides", "model", "cause"),
    [
        (["allocation=vllm.d1+d1", "sampling.topP=0.9"], "Mixtral-8x7B", "topP and topK"),
        pytest.param(["allocation=vllm.d1p2+d1"], "Mixtral-8x7B", "p above 1", marks=pytest.mark.slow),
        pytest.param(["allocation=sglang.d1+d1"], "Mistral-7B", "names no experts", marks=pytest.mark.slow),
    ],
)
def test_the_plan_refuses_a_replay_that_the_server_cannot_give(tmp_path, overrides, model, cause):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[model]))
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(grpo_with("algorithm.routingReplay=true", *overrides)))
    refused = rljob("plan", "job.yaml", "--model-config", "config.json", cwd=tmp_path)
    assert refused.returncode and cause in refused.stderr
