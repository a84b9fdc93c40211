"""Peak memory of an fsdp rank: its weights as ranks are added, its activations with c, and its experts with e.

Linux only. Run: python -m benchmarks.rank_memory [weights] [activations] [experts]
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.process_memory import MIB, resident_bytes
from rljob_api.allocation import parse_allocation
from rljob_api.plan import make_plan
from rljob_api.spec import RLJobSpec
from rljob_api.validation import parse_spec
from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Tokens
from rljob_worker.engines.base import Engine, EngineConfig
from rljob_worker.engines.create import create_engine
from rljob_worker.replicas.export import Exporter
from rljob_worker.replicas.served import served_actor
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.collector import Collector
from tests.support.tiny import tiny_tokenizer

WIDE = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}
# Llama 3's proportions, narrow enough for a CPU to attend over the long sequence.
NARROW = WIDE | {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
}
EXPERTS, EXPERT_WIDTH = 16, 704
MIXTURE: dict[str, Any] = NARROW | {
    "model_type": "qwen3_moe",
    "hidden_size": 384,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": EXPERT_WIDTH,
}
SHORT = 32  # so few tokens that weights, gradients and AdamW's moments are nearly all of the memory
LONG = 16_000


def write_model(folder: Path, settings: dict[str, Any]) -> int:
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    model.save_pretrained(folder)
    return int(model.num_parameters())


def spec_of(folder: Path, allocation: str) -> RLJobSpec:
    sections = {"algorithm": {"name": "sft"}, "data": {"train": [{"path": "unused"}]}, "allocation": allocation}
    return parse_spec(sections | {"models": {"actor": {"path": str(folder)}}})


def engine_of(folder: Path, allocation: str, ranks: Ranks) -> Engine:
    (actor,) = make_plan(spec_of(folder, allocation)).replicas
    return create_engine(EngineConfig(actor, folder, "language", SHORT), ranks)


def update(engine: Engine, tokens: int, sequences: int) -> None:
    sequence = Tokens([position % 500 for position in range(tokens)], [False] + [True] * (tokens - 1))
    batch = Batch.of([[sequence]] * sequences)
    if not engine.train_batch(batch, lambda _, outputs: -outputs.logprobs.sum(), 1e-5).updated:
        raise RuntimeError("training gave a gradient that is not finite")


def export(engine: Engine, folder: Path, allocation: str, ranks: Ranks) -> None:
    exporter = Exporter(spec_of(folder, allocation), folder, tiny_tokenizer(), (), print, ranks)
    with tempfile.TemporaryDirectory() as name:
        exporter.write(Path(name) if ranks.is_first else None, engine.pieces)


def publish(engine: Engine, folder: Path, allocation: str, backend: str, ranks: Ranks) -> None:
    """A whole version and a difference, as a fleet gets them."""
    actor = served_actor(spec_of(folder, allocation), backend, folder, engine, ranks.is_first)
    collector = Collector(actor.weights, torch.bfloat16, ranks)
    with tempfile.TemporaryDirectory() as name:
        collector.write_whole(Path(name) if ranks.is_first else None)
        collector.write_difference(Path(name) if ranks.is_first else None)


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def weights_peak(folder: Path, allocation: str, ranks: Ranks) -> float:
    """What loading, two updates and an export add to a process that has only imported the code."""
    before = resident_bytes("VmRSS")
    engine = engine_of(folder, allocation, ranks)
    for _ in range(2):
        update(engine, SHORT, 4)
    export(engine, folder, allocation, ranks)
    return (resident_bytes("VmHWM") - before) / MIB


def activations_peak(folder: Path, allocation: str, ranks: Ranks) -> float:
    """What an update on one long sequence adds to a process that has already made one on a short sequence."""
    engine = engine_of(folder, allocation, ranks)
    update(engine, SHORT, 1)
    forget_peak()
    before = resident_bytes("VmRSS")
    update(engine, LONG, 1)
    return (resident_bytes("VmHWM") - before) / MIB


class ExpertCounter(TorchDispatchMode):
    """The most experts in any stack of their weights, gradients or moments that an operation reads or makes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.most = 0
        self._shapes = [{MIXTURE["hidden_size"], width} for width in (EXPERT_WIDTH, 2 * EXPERT_WIDTH)]

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on this rank's part
        result = function(*args, **kwargs or {})
        # An empty model's parameters are made and at once moved to the meta device, without a byte being written.
        if function in (torch.ops.aten.empty.memory_format, torch.ops.aten.detach.default) or _is_meta(result):
            return result
        for each in tree_leaves((args, kwargs, result)):
            is_real = type(each) in (torch.Tensor, torch.nn.Parameter) and not _is_meta(each)
            if is_real and each.dim() == 3 and set(each.shape[1:]) in self._shapes:
                self.most = max(self.most, len(each))
        return result


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def experts_peaks(folder: Path, allocation: str, ranks: Ranks) -> dict[str, tuple[int, float]]:
    """For each phase: the most experts held in one stack, and the process's peak above what it began with."""
    peaks, before = {}, resident_bytes("VmRSS")

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        forget_peak()
        with ExpertCounter() as counter:
            yield
        peaks[name] = counter.most, (resident_bytes("VmHWM") - before) / MIB

    with phase("loading"):
        engine = engine_of(folder, allocation, ranks)
    with phase("training"):
        for _ in range(2):
            update(engine, SHORT, 4)
    with phase("saving"):
        dcp.save(engine.state(), checkpoint_id=folder / allocation)  # type: ignore[attr-defined]
    with phase("resuming"):
        dcp.load(state := engine.state(), checkpoint_id=folder / allocation)  # type: ignore[attr-defined]
        engine.load_state(state)
    for backend in ("hf", "vllm"):
        with phase(f"streaming to {backend}"):
            publish(engine, folder, allocation, backend, ranks)
    with phase("exporting"):
        export(engine, folder, allocation, ranks)
    return peaks


def on_rank(measure: Callable[..., Any], folder: Path, allocation: str, rank: int, size: int) -> Any:
    torch.set_num_threads(1)
    ranks = Ranks.join(dist.FileStore(str(folder / f"{allocation}.store"), size), rank, size, rank)
    result = measure(folder, allocation, ranks)
    ranks.barrier()
    return result


def by_rank(
    measure: Callable[..., Any], settings: dict[str, Any], *allocations: str
) -> Iterator[tuple[str, list[Any]]]:
    """Each measurement has new processes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.rank_memory", "transformers.models.llama.modeling_llama"])
    with tempfile.TemporaryDirectory() as name:
        with ProcessPoolExecutor(1, context) as pool:
            weights = pool.submit(write_model, Path(name), settings).result()
        kind = settings["model_type"]
        print(f"\n{kind} of {weights / 1e6:.0f}M weights: {16 * weights / MIB:.0f} MiB with gradients and moments")
        for allocation in allocations:
            size = parse_allocation(allocation).trainer_devices
            with ProcessPoolExecutor(size, context) as pool:
                calls = [pool.submit(on_rank, measure, Path(name), allocation, rank, size) for rank in range(size)]
                results = [call.result() for call in calls]
            yield allocation, results


def compare(what: str, measure: Callable[..., float], settings: dict[str, Any], *allocations: str) -> None:
    peaks = {}
    for allocation, results in by_rank(measure, settings, "d1", *allocations):
        peak = peaks[allocation] = max(results)
        print(f"{allocation}: {what} {peak:.0f} MiB a rank, {peak / peaks['d1']:.2f} of one device's", flush=True)


def count_experts() -> None:
    for allocation, results in by_rank(experts_peaks, MIXTURE, "d2", "d2e2"):
        for phase in results[0]:
            experts, peak = map(max, zip(*(result[phase] for result in results), strict=True))
            print(f"{allocation}, {phase}: {experts} of a layer's {EXPERTS} experts, peak {peak:.0f} MiB", flush=True)


PARTS: dict[str, Callable[[], None]] = {
    "weights": lambda: compare("peak", weights_peak, WIDE, "d2", "m2", "p2", "d4"),
    "activations": lambda: compare(f"{LONG:,} tokens take", activations_peak, NARROW, "c2"),
    "experts": count_experts,
}


def main(*parts: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 16)  # so that glibc gives freed tensors back, as a GPU reuses them
    for part in parts or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main(*sys.argv[1:])
