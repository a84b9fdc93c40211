import pytest
import torch

from rljob_api.errors import ManifestError
from rljob_worker.runtime.ranks import Ranks
from tests.engines.cases import (
    SIZES,
    WANTS,
    Case,
    assert_close,
    assert_identical,
    batch_of,
    restore,
    save,
    step_groups,
    train,
    weights_of,
)
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_model

LORA = {"lora": {"rank": 3, "alpha": 6}}


def train_adapters(ranks, case, folder, checkpoint):
    """Checks what must hold in every layout, and returns the gradient norms and the change in the weights."""
    engine, steps = case.engine(ranks, folder), step_groups()
    batch, start = batch_of(steps[0]), weights_of(engine)
    with engine.adapters_off():
        base = engine.forward(batch, WANTS)
    norms = [train(engine, steps[0]).grad_norm]
    save(engine, checkpoint)
    norms += [train(engine, groups).grad_norm for groups in steps[1:]]
    end, adapted = weights_of(engine), engine.forward(batch, WANTS)
    with engine.adapters_off():
        assert torch.equal(engine.forward(batch).logprobs, base.logprobs)
    assert all("lora_" in key or "score" in key for key in engine.state().keys() - {"progress"})

    resumed = restore(case.engine(ranks, folder), checkpoint)
    for groups in steps[1:]:
        train(resumed, groups)
    assert_identical(weights_of(resumed), end)
    merged = Case(head=case.head).engine(Ranks(), folder, trained=False)
    merged.load_weights(end.items())
    for name in ("logprobs", "values"):
        assert_close(getattr(merged.forward(batch), name), getattr(adapted, name), 1e-5)
    return norms, {name: end[name] - start[name] for name in end}


@pytest.mark.parametrize(
    ("architecture", "head", "targets", "changed"),
    [
        ("gpt2", "language", None, {"c_attn", "c_proj", "c_fc"}),
        ("llama", "value", ["q_proj", "mlp.down_proj"], {"q_proj", "down_proj", "score"}),
    ],
)
def test_only_the_targets_and_a_new_head_change(tmp_path, architecture, head, targets, changed):
    case = Case(head=head, settings={"lora": {"rank": 3, "targetModules": targets}})
    folder = tiny_model(tmp_path / "model", architecture)
    _, changes = train_adapters(Ranks(), case, folder, tmp_path / "checkpoint")
    assert {name.split(".")[-2] for name, change in changes.items() if change.any()} == changed
    assert max(torch.linalg.matrix_rank(c, rtol=1e-3) for c in changes.values() if c.dim() == 2) == 3


@pytest.mark.parametrize(
    "allocation",
    ["d2", *(pytest.param(layout, marks=pytest.mark.slow) for layout in ("m2", "p2", "d2m2p2", "c2e2", "d4e2"))],
)
def test_adapters_train_alike_in_every_layout(tmp_path, allocation):
    case, architecture = Case("fsdp", allocation, settings=LORA), "qwen3_moe" if "e" in allocation else "llama"
    folder = tiny_model(tmp_path / "model", architecture, **SIZES.get(architecture, {}))
    expected_norms, expected = train_adapters(Ranks(), Case(settings=LORA), folder, tmp_path / "one")
    norms, changes = run_ranks(case.layout.devices, train_adapters, case, folder, tmp_path / "many")[-1]
    assert_close(norms, expected_norms, 1e-4)
    for name, change in expected.items():
        assert_close(changes[name], change, 1e-3, name)


def test_alpha_scales_the_adapters(tmp_path):
    folder = tiny_model(tmp_path)
    engines = (Case(settings={"lora": {"rank": 3, "alpha": alpha}}).engine(Ranks(), folder) for alpha in (3, 12))
    small, large = (train(engine, step_groups()[0]).grad_norm for engine in engines)
    assert large == pytest.approx(4 * small, rel=1e-5)


def test_a_misspelt_target_is_refused(tmp_path):
    with pytest.raises(ManifestError, match=r"lora\.targetModules.*Did you mean `q_proj`"):
        Case(settings={"lora": {"targetModules": ["qproj"]}}).engine(Ranks(), tiny_model(tmp_path))
