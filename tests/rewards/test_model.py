"""The model reward gives what transformers gives for the text that the model was trained on."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from rljob.checks.scores import score_rows
from rljob.checks.subject import Subject
from rljob_api.errors import UserError
from rljob_api.manifest import load_manifest
from rljob_worker.data.loading import load_data
from rljob_worker.rewards.model import _Reader
from tests.data.helpers import assistant, spec_for, user, write_lines
from tests.rewards.helpers import ROW
from tests.support.jobs import manifest_of, run_job, write_manifest
from tests.support.tiny import EOS, plain_model, tiny_model, tiny_tokenizer


def scored(folder, rows, **fields):
    """As `rljob score` does it."""
    spec = {
        "algorithm": {"name": "grpo"},
        "allocation": "d2",
        "models": {"actor": {"path": "./not-needed"}},
        "rewards": [{"type": "model", "path": str(folder)} | fields],
        "data": {"train": [{"path": write_lines("scored.jsonl", rows)}]},
    }
    manifest, lines = load_manifest(write_manifest(Path(), manifest_of(spec))), []
    score_rows(Subject(manifest, manifest.jobs[0], False, None, Path.cwd()), lines.append)
    return [line["reward"] for line in lines]


def tiny_classifier(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "plot", "was", "good", "##s"]
    tiny_model(folder, "distilbert", "score", num_labels=2, id2label={0: "BAD", 1: "GOOD"}, max_position_embeddings=8)
    for file in folder.glob("*.jinja"):
        file.unlink()
    transformers.DistilBertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    return folder


def test_a_trained_reward_model_is_fed_as_in_its_training(tmp_path):
    pairs = [{"prompt": "Q", "chosen": " A", "rejected": " B"}, {"chosen": [user("Q"), assistant("A")]}]
    pairs[1]["rejected"] = [user("Q"), assistant("B")]
    template = "{% for m in messages %}{{ mark }}{{ m.content }}</s>{% endfor %}"
    data = {"applyChatTemplate": False, "chatTemplate": template, "chatTemplateArgs": {"mark": ">"}}
    models = {"actor": {"path": str(tiny_model(tmp_path / "base", pad_token_id=EOS))}}
    spec = spec_for(write_lines("pairs.jsonl", pairs), "rewardModel", data, models=models, steps=1)
    folder = run_job(spec.as_written(), tmp_path).folder / "model"

    model = plain_model(folder, "score")
    trained_on = [example.sequences[0].ids for example in load_data(spec, tiny_tokenizer(), 512).train]
    assert list(map(tiny_tokenizer().decode, trained_on)) == ["<s>Q A</s>", "<s>>Q</s>>A</s>"]
    expected = [model.score(model.model(torch.tensor([ids]))[0][0, -1]).item() for ids in trained_on]
    rows = [{"prompt": "Q", "completion": " A"}, {"prompt": [user("Q")], "completion": "A"}]
    assert scored(folder, rows) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("chat", "text"), [(True, "<|turn|>user\nQ</s>\n<|turn|>assistant\nA</s>\n"), (False, "QA")])
def test_another_trainers_reward_model_scores_as_in_transformers(tmp_path, chat, text):
    folder = tiny_model(tmp_path / "ranker", head="score", chat=chat, pad_token_id=EOS)
    expected = plain_model(folder, "score")(**tiny_tokenizer()(text, return_tensors="pt")).logits.item()
    assert scored(folder, [{"prompt": "Q", "completion": "A"}]) == pytest.approx([expected], abs=1e-5)


def test_an_encoder_reads_prompt_and_completion_as_one_text_cut_to_its_context(tmp_path):
    folder = tiny_classifier(tmp_path / "classifier")
    model, tokenizer = plain_model(folder, "score"), transformers.AutoTokenizer.from_pretrained(folder)
    completions = ["s was good", "", " was good" * 20]
    inputs = (tokenizer(f"the plot{text}", truncation=True, max_length=8, return_tensors="pt") for text in completions)
    expected = [model(one["input_ids"]).logits.softmax(-1)[0, 1].item() for one in inputs]
    rows = [{"prompt": "the plot", "completion": text} for text in completions]
    assert scored(folder, rows, label="GOOD") == pytest.approx(expected, abs=1e-6)
    chat = _Reader(folder, "GOOD", False, "").tokens(replace(ROW, prompt=[user("the plot")]), "was")
    assert chat["tokens"].tolist() == tokenizer("the plot was")["input_ids"]


def test_a_model_or_label_that_cannot_give_a_reward_is_refused(tmp_path):
    rows, classifier = [{"prompt": "Q", "completion": "A"}], tiny_classifier(tmp_path / "classifier")
    with pytest.raises(UserError, match=r"rewards\[0\].label: is required.*BAD, GOOD"):
        scored(classifier, rows)
    with pytest.raises(UserError, match=r"no class `good`\. Did you mean `GOOD`"):
        scored(classifier, rows, label="good")
    with pytest.raises(UserError, match="Use a trained sequence classifier"):
        scored(tiny_model(tmp_path / "language"), rows)
