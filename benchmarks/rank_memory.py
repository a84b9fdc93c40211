"""Peak memory of an fsdp rank as ranks are added. Linux only. Run: python -m benchmarks.rank_memory"""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from benchmarks.process_memory import MIB, resident_bytes
from rljob_api.plan import make_plan
from rljob_api.validation import parse_spec
from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Tokens
from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.create import create_engine
from rljob_worker.runtime.ranks import Ranks

ALLOCATIONS = {"d1": 1, "d2": 2, "m2": 2, "p2": 2, "d4": 4}
MODEL = {
    "vocab_size": 4096,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}
TOKENS = 32  # so few that weights, gradients and AdamW's moments are nearly all of the memory


def write_model(folder: Path) -> int:
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**MODEL))
    model.save_pretrained(folder)
    return int(model.num_parameters())


def peak_mebibytes(folder: Path, allocation: str, rank: int) -> float:
    """What loading, two updates and an export add to a process that has only imported the code."""
    torch.set_num_threads(1)
    size = ALLOCATIONS[allocation]
    ranks = Ranks.join(dist.FileStore(str(folder / f"{allocation}.store"), size), rank, size, rank)
    sections = {"algorithm": {"name": "sft"}, "data": {"train": [{"path": "unused"}]}, "allocation": allocation}
    (actor,) = make_plan(parse_spec(sections | {"models": {"actor": {"path": str(folder)}}})).replicas
    batch = Batch.of([[Tokens(list(range(TOKENS)), [False] + [True] * (TOKENS - 1))]] * 4)
    before = resident_bytes("VmRSS")
    engine = create_engine(EngineConfig(actor, folder, "language", TOKENS), ranks)
    for _ in range(2):
        engine.train_batch(batch, lambda _, outputs: -outputs.logprobs.sum(), 1e-5)
    if not all([weight.isfinite().all() for _, weight in engine.weights()]):  # noqa: C419 (every rank must drain it)
        raise RuntimeError("training gave weights that are not finite")
    ranks.barrier()
    return (resident_bytes("VmHWM") - before) / MIB


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 16)  # so that glibc gives freed tensors back, as a GPU reuses them
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.rank_memory", "transformers.models.llama.modeling_llama"])
    with tempfile.TemporaryDirectory() as name:
        folder, peaks = Path(name), {}
        with ProcessPoolExecutor(1, context) as pool:
            weights = pool.submit(write_model, folder).result()
        print(f"Llama of {weights / 1e6:.0f}M weights: {16 * weights / MIB:.0f} MiB with gradients and moments")
        for allocation, size in ALLOCATIONS.items():
            with ProcessPoolExecutor(size, context) as pool:
                peaks[allocation] = max(pool.map(peak_mebibytes, [folder] * size, [allocation] * size, range(size)))
            ratio = peaks[allocation] / peaks["d1"]
            print(f"{allocation}: peak {peaks[allocation]:.0f} MiB a rank, {ratio:.2f} of one device's", flush=True)


if __name__ == "__main__":
    main()
