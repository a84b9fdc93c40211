"""The real engine's peak at real sizes, on tensors and ranks that take no memory, against `rljob plan`."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest.mock import MagicMock, patch

import pytest
import torch
import torch.distributed as dist
import transformers
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from rljob_api.dimensions import Dimensions
from rljob_api.memory import keeps_whole, micro_batch_tokens
from rljob_api.plan import make_plan
from rljob_api.validation import parse_spec
from rljob_worker.core.batch import Batch
from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.blueprint import Blueprint
from rljob_worker.engines.grid import Grid
from rljob_worker.engines.native.engine import TorchEngine
from rljob_worker.engines.work import Work
from rljob_worker.modeling import attention
from rljob_worker.modeling.outputs import Wants
from rljob_worker.modeling.packing import Packer
from rljob_worker.modeling.wide_product import wide_product
from rljob_worker.runtime.ranks import Ranks
from tests.support.jobs import write_manifest
from tests.support.manifests import rljob
from tests.support.tiny import completed

GPU_BYTES = 80 << 30


def llama(width, layers, heads, feed_forward):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return transformers.LlamaConfig(**sizes, intermediate_size=feed_forward, num_key_value_heads=8, vocab_size=128256)


MODELS = {"1B": llama(2048, 16, 32, 8192), "8B": llama(4096, 32, 32, 14336), "70B": llama(8192, 80, 64, 28672)}


def give_fake_memory(faking, stage, device):
    """From here on, new tensors have sizes and no values."""
    faking.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
    for module in stage.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            shard = torch.empty(weight._local_tensor.shape, dtype=weight.dtype)
            setattr(module, name, torch.nn.Parameter(DTensor(shard, weight._spec, requires_grad=False)))


def peak_of_an_update(spec, folder):
    """Two full micro-batches on the first rank, with the GPU's kernels, and the optimizer's step."""
    plan = make_plan(spec)
    [replica], sizes = plan.replicas, Dimensions.read(json.loads((folder / "config.json").read_text()))
    tokens = micro_batch_tokens(spec, plan, {"actor": sizes}, GPU_BYTES)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=plan.trainer_devices)
    for leaf in (attention._forward, attention._backward, wide_product):
        leaf._in_use["cpu", torch.bfloat16] = leaf.cuda

    tracker, grid = MemTracker(), Grid(replica.layout, Ranks(size=plan.trainer_devices))
    tracker._mod_tracker = MagicMock(parents=set())  # its accounts for each module allow only one micro-batch
    whole = keeps_whole(replica, sizes, GPU_BYTES)
    config = EngineConfig(replica, folder, "language", tokens, keeps_whole=whole)
    sequences = [[completed([number], [7] * 512)] for number in range(2 * tokens // 512 * replica.layout.data)]
    work = Work(
        Batch.of(sequences), config, grid, Packer(packs=True), Wants(), lambda batch, outputs: outputs.logprobs.sum()
    )
    assert (len(work), work.most_tokens) == (2, tokens)
    with (
        ExitStack() as faking,
        patch("rljob_worker.engines.native.engine.materialize", partial(give_fake_memory, faking)),
        patch.multiple(TorchEngine, _load_starting_weights=lambda self: None, _norm=lambda *_: 1.0),
        patch.object(Batch, "to", lambda batch, device: batch),
    ):
        engine = TorchEngine(config, Blueprint(config), grid)
        engine._tuned_for_cpu = False
        tracker.track_external(*(each for kind in engine._optimizer.tensors.values() for each in kind.values()))
        with tracker:
            engine._update(work, 1e-6)
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"], tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks", "settings"),
    [
        ("8B", 8, {}),
        ("70B", 64, {}),
        ("70B", 64, {"activationCheckpointing": True}),
        ("1B", 8, {}),  # small enough to stay whole between micro-batches
    ],
    ids=str,
)
def test_the_peak_is_within_15_percent_of_the_estimate(tmp_path, model, ranks, settings):
    MODELS[model].save_pretrained(tmp_path / "model")
    actor = {"path": str(tmp_path / "model"), "dtype": "bfloat16", "randomWeights": True, **settings}
    spec = {
        "algorithm": {"name": "sft"},
        "models": {"actor": actor},
        "data": {"train": [{"path": "some/dataset"}]},
        "allocation": f"d{ranks}",
        "accelerator": "nvidia.com/gpu",
    }
    estimate = json.loads(rljob("plan", write_manifest(tmp_path, spec), "--json").stdout)["memoryBytes"]["trainer"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        peak, tokens = pool.submit(peak_of_an_update, parse_spec(spec), tmp_path / "model").result()
    print(f"{model} on {ranks}, {tokens} tokens: peak {peak / 2**30:.1f} GiB, estimate {estimate / 2**30:.1f} GiB")
    assert peak == pytest.approx(estimate, rel=0.15)
    assert peak < GPU_BYTES
