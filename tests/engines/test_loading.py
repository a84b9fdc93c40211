"""Starting weights: from files of every kind, new heads, random ones, and folders that are not what they should be."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from rljob_api.errors import UserError
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import Case, assert_close, assert_identical, batch_of, step_groups, train, weights_of
from tests.support.tiny import plain_model, tiny_model

REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def folder(tmp_path):
    return tiny_model(tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def as_shards(folder):
    model = plain_model(folder)
    model.save_pretrained(folder, max_shard_size="20KB")
    (folder / "model.safetensors").unlink(missing_ok=True)


def as_pickle(folder):
    torch.save(plain_model(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def without_prefix(folder):
    edit_weights(folder, lambda weights: {name.removeprefix("model."): w for name, w in weights.items()})


def tied_under_its_second_name(folder):
    edit_weights(folder, lambda w: {name.replace("model.embed_tokens", "lm_head"): w[name] for name in w})


@pytest.mark.parametrize("rewrite", [as_shards, as_pickle, without_prefix, tied_under_its_second_name])
def test_every_way_to_store_a_model_loads(folder, rewrite):
    expected = {name: weight.detach().clone() for name, weight in plain_model(folder).named_parameters()}
    rewrite(folder)
    assert_identical(weights_of(Case().engine(Ranks(), folder)), expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights.*randomWeights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version 1"), "cannot read.*model.safetensors"),
        (lambda folder: edit_config(folder, tie_word_embeddings=False), "lack lm_head.weight"),
        (lambda folder: edit_config(folder, intermediate_size=48), r"\[64, 32\] in its weights, but \[48, 32\]"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}), "quantized"),
    ],
)
def test_a_broken_folder_gets_a_clear_error(folder, spoil, message):
    spoil(folder)
    with pytest.raises(UserError, match=message):
        Case().engine(Ranks(), folder)


def test_a_trained_model_gets_a_new_head_but_a_reward_model_must_bring_one(folder):
    assert not weights_of(Case(head="value").engine(Ranks(), folder))["score.weight"].any()
    first, again, other = (weights_of(Case(head="score").engine(Ranks(), folder, seed=seed)) for seed in (1, 1, 2))
    assert_identical(first, again)
    assert [name for name in first if not torch.equal(first[name], other[name])] == ["score.weight"]
    with pytest.raises(UserError, match=r"lack score\.weight.*trained sequence classifier"):
        Case(head="score").engine(Ranks(), folder, trained=False, role="reward")


def test_random_weights_need_only_the_config_and_follow_it(folder):
    (folder / "model.safetensors").unlink()
    state = torch.get_rng_state()
    weights = weights_of(Case(settings={"randomWeights": True}).engine(Ranks(), folder))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(*(weights[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in (0, 1)))
    for weight in weights.values():
        assert weight.std() == pytest.approx(0.1, rel=0.2) if weight.dim() > 1 else weight.eq(1).all()


def test_remote_code_runs_only_on_request(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    expected = train(Case().engine(Ranks(), folder), step_groups()[0])
    (folder / "own.py").write_text(REMOTE_CODE.format(mark=str(tmp_path / "ran")))
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    with pytest.raises(UserError, match="trustRemoteCode"):
        Case().engine(Ranks(), folder)
    assert not (tmp_path / "ran").exists()
    result = train(Case(settings={"trustRemoteCode": True}).engine(Ranks(), folder), step_groups()[0])
    assert (tmp_path / "ran").exists()
    assert_close([result.loss, result.grad_norm], [expected.loss, expected.grad_norm], 1e-5)


def test_a_weight_stream_must_account_for_every_name(folder):
    engine = Case().engine(Ranks(), folder, trained=False)
    weights = list(weights_of(engine).items())
    for stream, message in [
        (weights[1:], "was not given model.embed_tokens.weight"),
        ([*weights, ("lm_head.weight", weights[0][1])], "expects no lm_head.weight"),
        ([(weights[0][0], weights[0][1][:1]), *weights[1:]], r"of shape \[1, 32\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.load_weights(stream)
    assert len(engine.forward(batch_of(step_groups()[0])).logprobs) == 42


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("fsdp", "m2", "gpt2"), "gpt2 model cannot be split by m"),
        (Case("fsdp", "p2", "distilbert", "score"), "distilbert model cannot be split by p"),
        (Case("fsdp", "m4"), "num_key_value_heads is 2.*one of: 1, 2"),
        (Case("fsdp", "p3"), "number of layers is 2"),
    ],
    ids=str,
)
def test_a_layout_that_does_not_fit_the_model_is_refused(tmp_path, case, message):
    with pytest.raises(UserError, match=message):
        case.engine(Ranks(), tiny_model(tmp_path, case.architecture, case.head))
