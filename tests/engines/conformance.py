"""Runs a case on its ranks, and the same training with nothing but transformers and torch.optim."""

import traceback
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from rljob_worker.modeling.cpu import products
from rljob_worker.modeling.outputs import OUTPUT_NAMES, Outputs
from tests.engines.cases import (
    LEARNING_RATE,
    OPTIMIZER,
    TEMPERATURE,
    WANTS,
    assert_close,
    assert_identical,
    batch_of,
    loss_of,
    restore,
    save,
    step_groups,
    train,
    weights_of,
)
from tests.support.shares import divided, in_turns, own_tokens
from tests.support.tiny import plain_model


@dataclass
class Run:
    losses: list
    norms: list
    outputs: list
    start: dict
    end: dict
    gradients: dict | None = None  # of the first step, clipped


def run_plainly(folder, head):
    model = plain_model(folder, head)
    parameters = dict(model.named_parameters())
    decay = [
        {"params": [p for p in parameters.values() if p.dim() > 1], "weight_decay": OPTIMIZER["weightDecay"]},
        {"params": [p for p in parameters.values() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(decay, LEARNING_RATE, (OPTIMIZER["beta1"], OPTIMIZER["beta2"]), OPTIMIZER["epsilon"])
    stored = {*parameters, *dict(model.named_buffers())}
    start = {name: tensor.clone() for name, tensor in model.state_dict().items() if name in stored}
    run = Run([], [], [], start, parameters)
    for groups in step_groups():
        parts = [_plain_outputs(model, head, sequence) for group in groups for sequence in group]
        outputs = Outputs(**{name: torch.cat([getattr(part, name) for part in parts]) for name in OUTPUT_NAMES})
        loss = loss_of(batch_of(groups), outputs)
        loss.backward()
        run.losses.append(loss.item())
        run.outputs.append(outputs.map(torch.Tensor.detach))
        run.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIMIZER["maxGradNorm"]).item())
        run.gradients = run.gradients or {name: p.grad.clone() for name, p in parameters.items()}
        optimizer.step()
        optimizer.zero_grad()
    return run


def _plain_outputs(model, head, sequence):
    ids, counted = torch.tensor([sequence.ids]), torch.tensor(sequence.loss_mask[1:])
    if head == "score":
        return Outputs(scores=model(ids).logits)
    if head == "value":
        return Outputs(values=model.score(model.base_model(ids).last_hidden_state)[0, :-1, 0][counted])
    logits = model(ids).logits[0, :-1][counted]
    logprobs = (logits / TEMPERATURE).log_softmax(-1)
    chosen = logprobs.gather(1, ids[0, 1:][counted, None])[:, 0]
    return Outputs(chosen, -(logprobs.exp() * logprobs).sum(-1), logits.amin(-1), logits.amax(-1))


def run_cases(ranks, jobs):
    """For each (case, model folder, checkpoint folder): its run, or why it failed."""
    results = []
    for job in jobs:
        try:
            # A tiny model's products then go the way of a real one's, on any processor.
            with patch.multiple(products, MIN_MULTIPLICATIONS=1, ONEDNN_FORWARD=True, ONEDNN_FAR_AHEAD=True):
                results.append(_run_case(ranks, *job))
        except Exception:
            results.append(traceback.format_exc())
    return results


def _run_case(ranks, case, folder, checkpoint):
    engine, steps = case.engine(ranks, folder), step_groups()
    start, before = weights_of(engine), engine.forward(batch_of(steps[0]), WANTS)
    _check_divided_batch(ranks, engine, batch_of(steps[0]), before)
    results = [train(engine, steps[0])]
    save(engine, checkpoint)
    spoiled = train(engine, steps[1], lambda batch, outputs: loss_of(batch, outputs) * torch.nan)
    results += [train(engine, groups) for groups in steps[1:]]
    end, after = weights_of(engine), engine.forward(batch_of(steps[0]), WANTS)

    resumed = restore(case.engine(ranks, folder), checkpoint)
    again = [train(resumed, groups) for groups in steps[1:]]
    resumed_end = weights_of(resumed)
    frozen = case.engine(ranks, folder, trained=False)
    frozen.load_weights(engine.weights())
    frozen.offload()
    copied = frozen.forward(batch_of(steps[0]), WANTS)

    assert [result.updated for result in [*results, spoiled]] == [True, True, True, False]
    assert [(r.loss, r.grad_norm) for r in again] == [(r.loss, r.grad_norm) for r in results[1:]]
    assert_identical(resumed_end, end)
    for name in OUTPUT_NAMES:
        assert_close(getattr(before, name), getattr(results[0].outputs, name), 1e-5, f"forward's {name}")
        assert_close(getattr(copied, name), getattr(after, name), 1e-5, f"a frozen copy's {name}")
    return Run([r.loss for r in results], [r.grad_norm for r in results], [r.outputs for r in results], start, end)


def _check_divided_batch(ranks, engine, batch, whole):
    """Each rank gets the outputs of the sequences that it holds, whichever ranks computed them."""
    share = divided(batch, in_turns(ranks), ranks)
    outputs, loss = engine.evaluate(share, loss_of, WANTS)
    assert_close(loss, float(loss_of(batch, whole)), 1e-5, "a divided batch's loss")
    for name in OUTPUT_NAMES:
        expected = getattr(whole, name)
        if len(expected) and name != "scores":
            expected = expected[own_tokens(share, batch)]
        assert_close(getattr(outputs, name), expected, 1e-5, f"a divided batch's {name}")


def saved_gradients(checkpoint):
    """After one update, AdamW's running mean is 1 - beta1 times the gradient."""
    dcp_to_torch_save(checkpoint, checkpoint / "whole.pt")
    state = torch.load(checkpoint / "whole.pt")["model"]
    means = {key.removeprefix("exp_avg."): mean for key, mean in state.items() if key.startswith("exp_avg.")}
    return {name: mean / (1 - OPTIMIZER["beta1"]) for name, mean in means.items()}


def assert_same_training(run, plain, tolerance):
    assert_identical(run.start, plain.start)
    for step, (outputs, expected) in enumerate(zip(run.outputs, plain.outputs, strict=True)):
        assert_close(run.losses[step], plain.losses[step], tolerance, f"loss of step {step}")
        assert_close(run.norms[step], plain.norms[step], tolerance, f"gradient norm of step {step}")
        for name in OUTPUT_NAMES:
            assert_close(getattr(outputs, name), getattr(expected, name), tolerance, f"{name} of step {step}")
    assert run.gradients.keys() == plain.gradients.keys()
    for name in plain.gradients:
        start = plain.start[name]
        assert_close(run.gradients[name], plain.gradients[name], tolerance, f"gradient of {name}")
        # A weight without a real gradient, such as a key's bias, moves by rounding noise alone.
        if plain.gradients[name].norm() > 1e-6:
            assert_close(run.end[name] - start, plain.end[name].detach() - start, 10 * tolerance, f"change in {name}")
