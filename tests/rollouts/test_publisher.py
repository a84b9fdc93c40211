"""What ranks publish from their own shards is, on a server's disk, the gathered model after the cast."""

import pytest
import torch

from rljob_worker.replicas.served import served_actor
from rljob_worker.replicas.stored_form import for_servers
from rljob_worker.rollouts.publisher import Publisher
from rljob_worker.rollouts.shelf import Shelf
from rljob_worker.weights import collector
from rljob_worker.weights.shards import mapped_tensors, served_type
from rljob_worker.weights.staging import Staging, Version
from rljob_worker.weights.working_copy import WorkingCopy
from tests.engines.cases import SIZES, WANTS, Case, batch_of, loss_of, require, step_groups, zero
from tests.support.ranks import run_ranks
from tests.support.same_bytes import assert_same_bytes
from tests.support.servers.running import server_spec
from tests.support.tiny import VOCABULARY, tiny_model

BFLOAT16 = {"settings": {"dtype": "bfloat16"}}
LORA = {"settings": {"dtype": "bfloat16", "lora": {"rank": 2, "alpha": 64}}, "label": "lora"}
QUICK = [Case("fsdp", "d2e2", "qwen3_moe", **BFLOAT16), Case("fsdp", "m2", **LORA)]
SLOW = [
    *(Case("fsdp", layout, **BFLOAT16) for layout in ("d1", "d3", "p2", "d3m2", "d2m2p2")),
    *(Case("fsdp", layout, **LORA) for layout in ("d2", "p2")),
    Case("fsdp", "d2", "gpt2", **LORA),
    Case("fsdp", "d4e2", "mixtral", **BFLOAT16),  # which cuts within each expert
    *(Case("fsdp", "d2e2", kind, **BFLOAT16) for kind in ("deepseek_v3", "granitemoe", "gpt_oss")),
    *(Case("fsdp", layout, "qwen3_moe", **BFLOAT16) for layout in ("d3", "d4e2", "d2p2e2")),
    Case("fsdp", "m2", "gpt_neox", tied=False),
    Case("mock", "d2"),
    *(Case("deepspeed", layout, **zero(stage, "bfloat16")) for layout, stage in (("d2", 2), ("d2m2", 3), ("p2", 1))),
    Case("deepspeed", "m2", "qwen2", **zero(0, "bfloat16")),
    *(Case("megatron", layout, "qwen2", **BFLOAT16) for layout in ("d2m2", "p2")),
    *(Case("megatron", layout, "qwen3_moe", **BFLOAT16) for layout in ("d2e2", "d2m2e2")),
]


def publish_and_follow(ranks, case, model, folder):
    collector.ROUND_BYTES = 10_000
    engine, dtype = case.engine(ranks, model), getattr(torch, case.settings.get("dtype", "float32"))
    spec = server_spec(models={"actor": {"path": str(model)}})
    for backend in ("hf", "vllm"):
        staging, releases, held = Staging(folder / backend), [], None
        shelf = Shelf(staging, None, 0, releases.append) if ranks.is_first else None
        actor = served_actor(spec, backend, model, engine, ranks.is_first)
        publisher, copy = Publisher(actor, dtype, ranks, shelf, lambda _: None), WorkingCopy(folder / backend, staging)
        gathered = engine.weights if backend == "hf" else for_servers(spec, model, engine.weights)
        for step, groups in enumerate(step_groups()):
            engine.train_batch(batch_of(groups), loss_of, 1e-3 if engine.adapted else 1e-5, WANTS)
            publisher.publish(Version(0, step))
            expected = {name: each.to(served_type(name, each, dtype), copy=True) for name, each in gathered()}
            if not shelf:
                continue
            shelf.offering.result()
            way, held = releases[-1].way_from(held), releases[-1].version
            kinds = [parcel.kind for parcel in way]
            assert kinds == (["whole", "adapters"] if engine.adapted else ["difference"] if step else ["whole"])
            if way[0].kind == "whole":
                copy.start_from(way.pop(0))
            copy.patch(way)
            found = dict(mapped_tensors(copy.folder))
            if engine.adapted:
                base, sides = (dict(mapped_tensors(staging.folder(each.name))) for each in releases[-1].parcels)
                assert releases[-1].whole.version.step == 0
                assert_merged(found, expected, base, sides)
            else:
                assert_same_bytes(found, expected)


def assert_merged(found, expected, base, sides):
    """The trainer merges its float32 adapters, and a server those that the trainer computes with."""
    assert {tensor.dtype for tensor in sides.values()} == {torch.bfloat16}
    for name, weight in expected.items():
        change = (weight.float() - base[name].float()).norm()
        assert (change > 0) == (f"{name}.up" in sides)
        assert (found[name].float() - weight.float()).norm() <= 0.1 * change


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)], ids=str)
def test_a_server_gets_the_gathered_weights(tmp_path, case):
    require(case.backend)
    sizes = SIZES.get(case.architecture, {}) | {"vocab_size": VOCABULARY + 1}
    model = tiny_model(tmp_path / "model", case.architecture, tied=case.tied, **sizes)
    run_ranks(case.layout.devices, publish_and_follow, case, model, tmp_path)
