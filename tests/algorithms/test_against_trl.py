"""SFT's and DPO's first step against TRL's trainers on the same rows, and CISPO and distillation against its losses."""

import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from rljob_worker.runtime.ranks import Ranks
from tests.algorithms.steps import Plain, rollouts_of, step_spec, train_step
from tests.algorithms.test_policy_gradient import frozen_logprobs, grpo_advantages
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
    return ours.metrics[0], in_a_fork(first_step_of_trl, folder, rows, algorithm, models)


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


def in_a_fork(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def distillation_of_trl(actor, teacher, rollouts):
    """IW-OPD without its weighting of early tokens is plain on-policy distillation."""
    from trl.experimental.iw_opd import IWOPDTrainer

    plain, count = Plain(actor), sum(len(each.sampled) for each in rollouts)
    settings = {"temperature": 1, "iw_opd_gamma": 0, "iw_opd_epsilon": 1e-8}
    trainer = SimpleNamespace(model=plain.model, _metrics={"eval": defaultdict(list)}, **settings)
    losses = []
    for rollout, theirs in zip(rollouts, frozen_logprobs(teacher, rollouts), strict=True):
        ids, length = torch.tensor([rollout.tokens.ids]), len(theirs)
        parts = plain.model(ids).logits[:, -length - 1 : -1], ids[:, -length:], ids[:, -length:], theirs[None]
        losses.append(IWOPDTrainer._compute_iw_opd_loss(trainer, *parts, rollout.sampled[None], count))
    plain.update(sum(losses))
    return plain.norms[0], {name: weight.detach().numpy() for name, weight in plain.model.named_parameters()}


def cispo_of_trl(actor, rollouts, folder):
    import datasets
    import trl
    from torch.nn.utils.rnn import pad_sequence

    plain = Plain(actor)
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    trainer = trl.GRPOTrainer(
        plain.model,
        reward_funcs=lambda completions, **_: [0] * len(completions),
        args=trl.GRPOConfig(folder, loss_type="cispo", epsilon_high=1.1, **settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": "unread"}]),
        processing_class=tiny_tokenizer(chat=False),
    )
    plain.model.eval()
    prompts = [torch.tensor(each.tokens.ids[: -len(each.sampled)]) for each in rollouts]
    completions = [torch.tensor(each.tokens.ids[-len(each.sampled) :]) for each in rollouts]
    inputs = {
        "prompt_ids": pad_sequence(prompts, True, padding_side="left"),
        "prompt_mask": pad_sequence(list(map(torch.ones_like, prompts)), True, padding_side="left"),
        "completion_ids": pad_sequence(completions, True),
        "completion_mask": pad_sequence(list(map(torch.ones_like, completions)), True),
        "old_per_token_logps": pad_sequence([each.sampled for each in rollouts], True),
        "advantages": torch.tensor(grpo_advantages({}, rollouts, [torch.zeros(1)] * len(rollouts))),
        "num_items_in_batch": torch.tensor(float(sum(map(len, completions)))),
    }
    for _ in range(2):
        plain.update(trainer._compute_loss(plain.model, inputs))
    return sum(plain.norms) / 2, {name: weight.detach().numpy() for name, weight in plain.model.named_parameters()}


def assert_same_update(step, norm, weights):
    assert step.metrics["grad_norm"] == pytest.approx(norm, rel=1e-4)
    theirs = {name: torch.from_numpy(weight) for name, weight in weights.items()}
    torch.testing.assert_close(step.weights["actor"], theirs, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_distillation(actor, other_model):
    rollouts, batch = rollouts_of(actor)
    spec = step_spec(actor, {"name": "distill"}, {"teacher": other_model}, rewards=[])
    step = train_step(Ranks(), spec, batch.with_per_sequence(reward=torch.zeros(len(batch), dtype=torch.float64)))
    assert_same_update(step, *in_a_fork(distillation_of_trl, actor, other_model, rollouts))


@pytest.mark.slow
def test_cispo(tmp_path, actor):
    """TRL's epsilon_high is the bound itself."""
    rollouts, batch = rollouts_of(actor)
    settings = {"name": "grpo", "policyLoss": "cispo", "clipHigh": 0.1, "updateEpochs": 2}
    step = train_step(Ranks(), step_spec(actor, settings), batch)
    assert step.metrics["clipped_share"] > 0
    assert_same_update(step, *in_a_fork(cispo_of_trl, actor, rollouts, tmp_path))
