import pytest
import transformers

from rljob_api.allocation import Layout
from rljob_api.errors import ManifestError
from rljob_worker.engines.rehearsal import write_stand_in
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import Case, step_groups, train
from tests.support.ranks import run_ranks
from tests.support.tiny import VOCABULARY, tiny_tokenizer


def full_size(folder, architecture, **settings):
    """Most of transformers' default configs describe billions of weights."""
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    transformers.AutoConfig.for_model(architecture, **tokens | settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2", "gemma2", "mixtral"])
def test_a_stand_in_is_tiny_fits_the_layouts_and_trains(tmp_path, architecture):
    real = full_size(tmp_path / "real", architecture)
    folder = write_stand_in(real, tmp_path / "tiny", "spec.models.actor", [Layout(tensor=2), Layout(pipeline=2)])
    config, original = map(transformers.AutoConfig.from_pretrained, (folder, real))
    assert (config.model_type, config.max_position_embeddings) == (architecture, original.max_position_embeddings)
    assert (config.num_attention_heads, config.num_hidden_layers) == (4, 2)
    assert (folder / "model.safetensors").stat().st_size < 10_000_000
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    assert train(Case().engine(Ranks(), folder), step_groups()[0]).grad_norm > 0


def test_a_classifier_keeps_its_labels_and_the_seed_decides_the_weights(tmp_path):
    labels = {"architectures": ["DistilBertForSequenceClassification"], "id2label": {0: "NO", 1: "YES"}}
    real = full_size(tmp_path / "real", "distilbert", **labels)
    folders = [write_stand_in(real, tmp_path / name, "spec.rewards[0]", [Layout(pipeline=4)], 3) for name in "ab"]
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 1
    engine = Case(head="score").engine(Ranks(), folders[0], trained=False, role="reward")
    assert engine.model_config.id2label == labels["id2label"]


def test_it_finds_a_layout_that_the_real_model_does_not_fit(tmp_path):
    with pytest.raises(ManifestError, match="number of layers is 32"):
        write_stand_in(full_size(tmp_path, "llama"), tmp_path / "tiny", "spec.models.actor", [Layout(pipeline=3)])


@pytest.mark.slow
def test_a_stand_in_keeps_experts_and_has_heads_for_c(tmp_path):
    folder = full_size(tmp_path / "real", "deepseek_v3", n_routed_experts=16)
    case = Case("fsdp", "c4e2")
    stand_in = write_stand_in(folder, tmp_path / "stand-in", "spec.models.actor", [case.layout])
    assert all(run_ranks(4, lambda ranks: train(case.engine(ranks, stand_in), step_groups()[0]).updated))
