"""`model/` is the model that went in: its tensors, its names and its class, and it stops where it was taught to."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rljob_worker.modeling.loading import load_tokenizer, named_weights
from rljob_worker.replicas.export import Exporter
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.pieces import Piece
from tests.algorithms.toy import weights_in
from tests.engines import cases
from tests.engines.cases import Case
from tests.engines.test_conformance import BFLOAT16
from tests.support import vision
from tests.support.jobs import run_job, start_job, write_rows
from tests.support.ranks import run_ranks
from tests.support.runs.specs import GRPO, SFT, hold_before, release
from tests.support.servers.running import server_spec
from tests.support.tiny import CHAT_TEMPLATE, EOS, VOCABULARY, plain_model, tiny_model, tiny_tokenizer

slow = pytest.mark.slow
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ARCHITECTURES = {
    "qwen3_moe": EXPERTS | {"num_experts": 12},  # over ten, where the order of names is not that of numbers
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "deepseek_v3": EXPERTS
    | LATENT
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    "gpt_neox": {"tied": False},
}
SPARE = 3  # the id of <|spare0|>


def train(folder, base=SFT, rate=1e-2, check=True, fields=(), **actor):
    actor = {"path": "./input", "optimizer": {"learningRate": rate}, **actor}
    return run_job(base | {"steps": 1, "models": {"actor": actor}} | dict(fields), folder, check=check)


def settings(result, name="generation_config.json"):
    return json.loads((result.folder / "model" / name).read_text())


def rewrite_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def shapes(folder):
    return {key: tensor.shape for key, tensor in weights_in(folder).items()}


def vision_model(folder):
    text = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    return folder


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k == "qwen3_moe" else slow) for k in ARCHITECTURES])
def test_a_model_that_learns_nothing_comes_out_tensor_for_tensor(folder, kind):
    source = tiny_model(folder / "input", kind, **ARCHITECTURES[kind])
    result = train(folder, rate=0.0)
    torch.testing.assert_close(weights_in(result.folder / "model"), weights_in(source), rtol=0, atol=0)


@slow
@pytest.mark.parametrize(("allocation", "actor"), [("d2", {}), ("d1", {"lora": {}}), ("d1", {"randomWeights": True})])
def test_trained_experts_are_stored_under_the_inputs_names(folder, allocation, actor):
    source = tiny_model(folder / "input", "qwen3_moe", **ARCHITECTURES["qwen3_moe"])
    result = train(folder, fields={"allocation": allocation}, **actor)
    assert shapes(result.folder / "model") == shapes(source)
    assert not torch.equal(
        *(plain_model(each)(torch.tensor([[9]])).logits for each in (source, result.folder / "model"))
    )


@slow
def test_experts_that_came_fused_stay_fused(folder):
    source = tiny_model(folder / "input", "qwen3_moe", **ARCHITECTURES["qwen3_moe"])
    plain_model(source).save_pretrained(source, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in shapes(source)
    assert shapes(train(folder).folder / "model") == shapes(source)


def test_a_vision_tower_is_kept_even_if_the_input_is_gone_by_the_end(folder):
    before = {key: tensor.clone() for key, tensor in weights_in(vision_model(folder / "input")).items()}
    (folder / "hold").write_text("1")
    with start_job(SFT | {"steps": 1, "models": {"actor": {"path": "./input"}}}, folder) as job:
        hold_before(job, folder, 1)
        shutil.rmtree(folder / "input")
        release(folder)
        result = job.finish().folder / "model"

    after = weights_in(result)
    assert after.keys() == before.keys()
    unchanged = {key for key in before if torch.equal(before[key].float(), after[key].float())}
    assert unchanged == {key for key in before if ".visual." in key} != set()
    whole, found = transformers.AutoModelForImageTextToText.from_pretrained(result, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert whole.config.architectures == ["Qwen3_5ForConditionalGeneration"]
    assert transformers.AutoModelForCausalLM.from_pretrained(result).dtype == torch.float32
    assert (result / "preprocessor_config.json").read_text() == '{"patch_size": 16}'


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k == "llava" else slow) for k in vision.ARCHITECTURES])
def test_a_model_that_saw_images_comes_out_whole_with_its_processor(tmp_path, kind):
    source, trained = (vision.tiny_vision_model(tmp_path / str(seed), kind, seed) for seed in range(2))
    (result := tmp_path / "result").mkdir()
    exporter = Exporter(server_spec(), source, load_tokenizer(source), (), pytest.fail, Ranks(), sees_images=True)
    pieces = [[Piece.of(*each)] for each in named_weights(vision.plain_vision_model(trained))]
    exporter.write(result, lambda cuts, exact: iter(pieces))

    torch.testing.assert_close(weights_in(result), weights_in(trained), rtol=0, atol=0)
    _, found = transformers.AutoModelForImageTextToText.from_pretrained(result, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    inputs = (dict(vision.plain_inputs(each, [vision.picture()], "What?")) for each in (result, source))
    torch.testing.assert_close(*inputs)


def test_keys_without_a_prefix_old_buffers_and_a_tied_tensors_second_copy_are_kept(folder):
    source = tiny_model(folder / "input", "gpt2")
    rewrite_weights(
        source,
        lambda tensors: (
            {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()}
            | {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "lm_head.weight": tensors["transformer.wte.weight"] + 1}
        ),
    )
    result = train(folder)
    after = weights_in(result.folder / "model")
    assert shapes(result.folder / "model") == shapes(source)
    assert torch.equal(after["lm_head.weight"], after["wte.weight"])
    assert any("set tie_word_embeddings to false" in warning for warning in result.status.warnings)


@slow
def test_a_reward_model_has_the_inputs_body_and_a_new_head(folder):
    source = tiny_model(folder / "input", "mixtral", tied=False, **ARCHITECTURES["mixtral"])
    write_rows(folder / "rows.jsonl", [{"prompt": "a", "chosen": "yes", "rejected": "no"}])
    result = train(folder, fields={"algorithm": {"name": "rewardModel"}})
    assert shapes(result.folder / "model").keys() ^ shapes(source).keys() == {"lm_head.weight", "score.weight"}
    assert settings(result, "config.json")["architectures"] == ["MixtralForSequenceClassification"]


@pytest.mark.parametrize("has_settings", [True, pytest.param(False, marks=slow)])
def test_it_stops_at_the_end_of_turn_that_it_was_taught(folder, has_settings):
    source = tiny_model(folder / "input")
    if not has_settings:
        (source / "generation_config.json").unlink()
    write_rows(folder / "rows.jsonl", [{"prompt": "say", "completion": "<|spare1|>a"}])
    data = SFT["data"] | {"chatTemplate": CHAT_TEMPLATE.replace("{{ eos_token }}", "<|spare0|>")}
    result = train(folder, fields={"data": data, "steps": 20})

    assert settings(result)["eos_token_id"] == [EOS, SPARE]
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.folder / "model")
    turn = [{"role": "user", "content": "say"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    reply = plain_model(result.folder / "model").generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "<|spare1|>a<|spare0|>"


def test_what_closes_only_earlier_turns_is_no_end_token(folder):
    tiny_model(folder / "input")
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    write_rows(folder / "rows.jsonl", [{"messages": turns}])
    template = CHAT_TEMPLATE.replace("{{ eos_token }}", "{{ '<|spare0|>' if loop.last else '<|spare1|>' }}")
    result = train(folder, fields={"data": SFT["data"] | {"chatTemplate": template}})
    assert settings(result)["eos_token_id"] == [EOS, SPARE]


@slow
def test_the_mark_at_which_rows_were_cut_off_is_no_end_token(folder):
    tiny_model(folder / "input", chat=False)
    write_rows(folder / "rows.jsonl", [{"text": "ab<|spare0|>cd"}])
    result = train(folder, fields={"data": SFT["data"] | {"maxTokens": 4, "overlong": "truncate"}})
    assert settings(result)["eos_token_id"] == EOS


def test_the_tokens_that_ended_its_samples_end_the_results(folder):
    tiny_model(folder / "input")
    sampling = {"maxNewTokens": 3, "stopTokenIds": [SPARE, 99999], "stop": ["END"]}
    result = train(folder, GRPO, fields={"sampling": sampling})
    assert any(warning.startswith("spec.sampling.stopTokenIds: 99999") for warning in result.status.warnings)
    assert settings(result)["eos_token_id"] == [EOS, SPARE]
    assert any(warning.startswith("spec.sampling.stop:") for warning in result.status.warnings)


@slow
@pytest.mark.parametrize("job", ["grpo", "rewardModel", "rehearsal", "randomWeights"])
def test_whatever_a_job_makes_of_a_model_with_a_vision_tower_loads_whole(folder, job):
    vision_model(folder / "input")
    fields, kind = {"rehearsal": job == "rehearsal"}, transformers.AutoModelForCausalLM
    if job == "rewardModel":
        write_rows(folder / "rows.jsonl", [{"prompt": "a", "chosen": "yes", "rejected": "no"}])
        fields, kind = {"algorithm": {"name": job}}, transformers.AutoModelForSequenceClassification
    actor = {"randomWeights": job == "randomWeights"}
    result = train(folder, GRPO if job == "grpo" else SFT, fields=fields, **actor)
    _, found = kind.from_pretrained(result.folder / "model", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]


def export_on(ranks, case, source, result):
    engine = case.engine(ranks, source)
    cases.train(engine, cases.step_groups()[0])
    spec = server_spec(models={"actor": {"path": str(source)}})
    Exporter(spec, source, load_tokenizer(source), (), pytest.fail, ranks).write(
        result if ranks.is_first else None, engine.pieces
    )
    return {name: weight.clone() for name, weight in engine.weights()}


@pytest.mark.parametrize(
    "case",
    [
        Case(**BFLOAT16),
        Case("fsdp", "d2e2", "qwen3_moe", **BFLOAT16),
        pytest.param(Case("fsdp", "d2e2", "granitemoe"), marks=pytest.mark.slow),
        pytest.param(Case("fsdp", "d2m2p2", **BFLOAT16), marks=pytest.mark.slow),
        pytest.param(Case("deepspeed", "d2", **BFLOAT16), marks=pytest.mark.slow),
        pytest.param(Case("megatron", "d2e2", "qwen3_moe", **BFLOAT16), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_ranks_pieces_add_up_to_the_unrounded_weights(tmp_path, case):
    cases.require(case.backend)
    source = tiny_model(tmp_path / "input", case.architecture, **cases.SIZES.get(case.architecture, {}))
    (result := tmp_path / "result").mkdir()
    expected = run_ranks(case.layout.devices, export_on, case, source, result)[0]
    found = dict(named_weights(transformers.AutoModelForCausalLM.from_pretrained(result)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
