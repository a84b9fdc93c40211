"""SFT's and DPO's first step, from rows of text, against TRL's trainers on the same rows."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.jobs import run_job, write_rows
from tests.support.tiny import plain_model, tiny_tokenizer

PAIRS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " made of cheese."},
    {"prompt": "Two and two", "chosen": " make four, of course.", "rejected": " no."},
    {"prompt": "Hi", "chosen": "!", "rejected": "?!"},
]


def first_steps(folder, rows, spec, algorithm, **models):
    """Our metrics and TRL's, whose trainer changes its process and so gets one of its own."""
    data = {"train": [{"path": write_rows(folder / "rows.jsonl", rows)}]}
    ours = run_job(spec | {"data": data, "steps": 1, "batchSize": len(rows), "maxTokensPerMicroBatch": 20}, folder)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return ours.metrics[0], pool.submit(first_step_of_trl, folder, rows, algorithm, models).result()


def first_step_of_trl(folder, rows, algorithm, folders):
    import datasets
    import trl

    trainer, models = getattr(trl, f"{algorithm}Trainer"), {name: plain_model(path) for name, path in folders.items()}
    settings = getattr(trl, f"{algorithm}Config")(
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
    return theirs.state.log_history[0]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


def test_sft(tmp_path, actor):
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    spec = {"algorithm": {"name": "sft"}, "models": {"actor": {"path": actor}}}
    ours, theirs = first_steps(tmp_path, rows, spec, "SFT", model=actor)
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)


def test_dpo(tmp_path, actor, other_model):
    spec = {"algorithm": {"name": "dpo"}, "models": {"actor": {"path": actor}, "reference": {"path": other_model}}}
    ours, theirs = first_steps(tmp_path, PAIRS, spec, "DPO", model=actor, ref_model=other_model)
    assert (ours["loss"], ours["grad_norm"], ours["margin"]) == pytest.approx(
        (theirs["loss"], theirs["grad_norm"], theirs["rewards/margins"]), rel=1e-4
    )
