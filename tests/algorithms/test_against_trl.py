"""SFT's and DPO's first step, from rows of text, against TRL's trainers on the same rows."""

import datasets
import pytest
import trl

from tests.support.jobs import run_job, write_rows
from tests.support.tiny import plain_model, tiny_tokenizer

PAIRS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " made of cheese."},
    {"prompt": "Two and two", "chosen": " make four, of course.", "rejected": " no."},
    {"prompt": "Hi", "chosen": "!", "rejected": "?!"},
]


def first_steps(folder, rows, spec, trainer, config, **models):
    """Our metrics and TRL's."""
    data = {"train": [{"path": write_rows(folder / "rows.jsonl", rows)}]}
    ours = run_job(spec | {"data": data, "steps": 1, "batchSize": len(rows), "maxTokensPerMicroBatch": 20}, folder)
    settings = config(
        output_dir=folder / "trl",
        per_device_train_batch_size=len(rows),
        max_steps=1,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    dataset = datasets.Dataset.from_list(rows)
    theirs = trainer(**models, args=settings, train_dataset=dataset, processing_class=tiny_tokenizer(chat=False))
    theirs.train()
    return ours.metrics[0], theirs.state.log_history[0]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def test_sft(tmp_path, actor):
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    spec = {"algorithm": {"name": "sft"}, "models": {"actor": {"path": actor}}}
    ours, theirs = first_steps(tmp_path, rows, spec, trl.SFTTrainer, trl.SFTConfig, model=plain_model(actor))
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)


def test_dpo(tmp_path, actor, other_model):
    spec = {"algorithm": {"name": "dpo"}, "models": {"actor": {"path": actor}, "reference": {"path": other_model}}}
    models = {"model": plain_model(actor), "ref_model": plain_model(other_model)}
    ours, theirs = first_steps(tmp_path, PAIRS, spec, trl.DPOTrainer, trl.DPOConfig, **models)
    assert (ours["loss"], ours["grad_norm"], ours["margin"]) == pytest.approx(
        (theirs["loss"], theirs["grad_norm"], theirs["rewards/margins"]), rel=1e-4
    )
