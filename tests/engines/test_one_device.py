import math
import tempfile

import pytest
import torch

from rljob_worker.core.batch import Batch
from rljob_worker.engines.offload import Offloaded
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import (
    LEARNING_RATE,
    Case,
    assert_close,
    assert_identical,
    batch_of,
    loss_of,
    step_groups,
    train,
    weights_of,
)
from tests.support.tiny import tiny_model

GROUPS = step_groups()[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def test_the_micro_batch_size_never_changes_the_result(folder):
    engines = [Case().engine(Ranks(), folder, max_tokens=budget) for budget in (1, 1000)]
    small, large = (train(engine, GROUPS) for engine in engines)
    assert_close([small.loss, small.grad_norm], [large.loss, large.grad_norm], 1e-5)
    for (name, weight), (_, expected) in zip(*(engine.weights() for engine in engines), strict=True):
        assert_close(weight, expected, 1e-5, name)


def test_an_empty_batch_and_a_loss_that_ignores_the_outputs_have_no_gradient(folder):
    engine = Case().engine(Ranks(), folder)
    assert len(engine.forward(Batch.of([])).logprobs) == 0
    empty = engine.train_batch(Batch.of([]), loss_of, LEARNING_RATE)
    constant = train(engine, GROUPS, lambda batch, outputs: batch.per_token["weight"].sum())
    assert (empty.loss, empty.grad_norm, constant.grad_norm) == (0, 0, 0)
    assert constant.loss == pytest.approx(1)


def test_updates_too_small_for_bfloat16_add_up_in_the_master_weights(folder):
    engine = Case(settings={"dtype": "bfloat16"}).engine(Ranks(), folder)
    engine.train_batch(batch_of(GROUPS), lambda batch, outputs: -outputs.logprobs.sum(), 1e-5)
    norm = weights_of(engine)["model.norm.weight"]
    assert norm.dtype == torch.float32
    assert norm.ne(1).all()
    assert norm.bfloat16().eq(1).all()


def test_float16_lowers_its_loss_scale_until_the_gradient_fits_and_then_raises_it(folder):
    options = {"init_scale": 1 << 21, "growth_interval": 2}
    engine = Case(settings={"dtype": "float16", "backendOptions": options}).engine(Ranks(), folder)
    start, skipped = weights_of(engine), 0
    while not (result := train(engine, GROUPS)).updated:
        skipped += 1
        assert skipped < 12 and not math.isfinite(result.grad_norm)
        assert_identical(weights_of(engine), start)
    assert skipped
    assert_close(result.grad_norm, train(Case().engine(Ranks(), folder), GROUPS).grad_norm, 1e-2)
    train(engine, GROUPS, lambda batch, outputs: loss_of(batch, outputs) / 8)
    assert engine.state()["progress"].tolist() == [2, 2 ** (21 - skipped + 1), 0]


def test_activation_checkpointing_keeps_less_for_the_backward_pass(folder):
    def saved_values(recompute):
        # On `hf`, the engine's own hooks would hide the saved tensors from these.
        engine, sizes = Case("mock", settings={"activationCheckpointing": recompute}).engine(Ranks(), folder), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            train(engine, GROUPS)
        return sum(sizes)

    assert saved_values(True) < saved_values(False) / 2


@pytest.mark.parametrize("device", ["cpu", "cuda"])  # only where the copy is kept depends on it
def test_an_offloaded_tensor_frees_its_memory_and_comes_back(device):
    whole = torch.arange(6.0).clone()
    part = whole[2:]
    copy = Offloaded([torch.empty(0), whole, torch.ones(1 << 20), part], torch.device(device))
    for _ in range(2):
        copy.release()
        assert whole.untyped_storage().nbytes() == 0
        copy.restore()
        assert (whole.tolist(), part.tolist()) == ([0, 1, 2, 3, 4, 5], [2, 3, 4, 5])


def test_a_frozen_model_that_cannot_be_written_out_stays_in_memory(tmp_path, monkeypatch, caplog):
    engine, batch = Case().engine(Ranks(), tiny_model(tmp_path), trained=False), batch_of(step_groups()[0])
    before = engine.forward(batch).logprobs
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    for _ in range(2):
        engine.offload()
        assert torch.equal(engine.forward(batch).logprobs, before)
    assert caplog.text.count("Set TMPDIR") == 1


def test_every_micro_batch_is_a_sign_of_life(folder):
    signs = []
    engine = Case().engine(Ranks(), folder, max_tokens=1, on_progress=lambda: signs.append("progress"))
    signs.clear()
    train(engine, GROUPS, lambda batch, outputs: signs.append("loss") or loss_of(batch, outputs))
    assert signs == ["progress", "loss"] * 7
