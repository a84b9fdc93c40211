"""What long episodes cost a trainer beside its model: memory for each token, and time against release 0.1.0."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import tokenizers
import transformers

from benchmarks import data_path_job
from benchmarks.data_path_job import COMPLETION_TOKENS, PROMPT_TOKENS, SAMPLES, VOCABULARY

_ROOT = Path(__file__).parent.parent
_PACKAGES = ("crds", "operator", "worker_image", "cli")
_RELEASE = "3345089"
_RANKS = 4
_ROWS, _ROWS_OF_RELEASE = 64, 16


@dataclass(frozen=True)
class Run:
    tokens: int  # of a step
    seconds: float  # of the quickest step, less the model's
    model_seconds: float
    rank_bytes: list[int]  # each one's peak above its idle level
    helper_bytes: int  # the same for the processes that the first rank starts

    def __str__(self) -> str:
        ranks = ", ".join(f"{each / self.tokens:.1f}" for each in self.rank_bytes)
        return (
            f"{self.tokens / 1e6:.1f}M tokens: {self.seconds:.2f} s of bookkeeping beside {self.model_seconds:.2f} s; "
            f"bytes a token by rank {ranks}, and {self.helper_bytes / self.tokens:.1f} in the first's children"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_model(folder / "model")
        _unpack_release(folder / "release")

        def run(title: str, source: Path, rows: int, ranks: int, staleness: int = 0) -> Run:
            result = _run(folder, source, rows, ranks, staleness)
            print(f"{title:<24}{result}", flush=True)
            return result

        old = run("0.1.0, 4 ranks", folder / "release", _ROWS_OF_RELEASE, _RANKS)
        new = run("4 ranks", _ROOT, _ROWS_OF_RELEASE, _RANKS)
        large = run("4 ranks", _ROOT, _ROWS, _RANKS)
        ahead = run("4 ranks, maxStaleness 1", _ROOT, _ROWS, _RANKS, staleness=1)
        single = run("1 rank", _ROOT, _ROWS, 1)
    print(f"Bookkeeping is {old.seconds / new.seconds:.1f} times as fast as 0.1.0's.")
    print(f"No rank holds more than {max(large.rank_bytes + ahead.rank_bytes) / large.tokens:.1f} bytes a token.")
    print(f"The ranks after the first hold at most {max(large.rank_bytes[1:]) / single.rank_bytes[0]:.2f} of one's.")


def _write_model(folder: Path) -> None:
    """With no layers and a few words, so that two cores get through millions of tokens."""
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_attention_heads": 1, "num_hidden_layers": 0}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=1 << 16, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)


def _unpack_release(folder: Path) -> None:
    archive = subprocess.run(["git", "archive", _RELEASE, *_PACKAGES], cwd=_ROOT, capture_output=True, check=False)
    if archive.returncode:
        raise SystemExit(f"This benchmark needs a clone with commit {_RELEASE}: {archive.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def _run(folder: Path, source: Path, rows: int, ranks: int, staleness: int) -> Run:
    work, job = Path(tempfile.mkdtemp(dir=folder)), data_path_job.__file__
    (work / "rows.jsonl").write_text(f"{json.dumps({'prompt': 'w1 ' * PROMPT_TOKENS})}\n" * rows * 3)
    spec = {
        "algorithm": {"name": "grpo", "samplesPerPrompt": SAMPLES, "maxStaleness": staleness},
        "allocation": f"hf.d1+d{ranks}",
        "accelerator": "cpu",
        "models": {"actor": {"path": str(folder / "model"), "backend": "mock"}},
        "data": {"train": [{"path": "rows.jsonl"}]},
        "sampling": {"maxNewTokens": COMPLETION_TOKENS},
        "rewards": [{"type": "python", "function": f"{job}:by_place"}],
        "hooks": {"afterStep": f"{job}:peaks", "beforeStep": f"{job}:idle_levels"},
        "batchSize": rows,
        "steps": 3,
    }
    manifest = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "long"}, "spec": spec}
    (work / "job.yaml").write_text(json.dumps(manifest))
    path = os.pathsep.join(str(source / package) for package in _PACKAGES)
    subprocess.run([sys.executable, "-P", job], cwd=work, env=os.environ | {"PYTHONPATH": path}, check=True)
    lines = [json.loads(line) for line in (work / "output/metrics.jsonl").read_text().splitlines()]
    last, cores = lines[-1], min(ranks, len(os.sched_getaffinity(0)))
    # The first step also starts things up.
    before, step = min(pairwise(lines), key=lambda pair: pair[1]["step_seconds"])
    model = (step["model_seconds_so_far"] - before["model_seconds_so_far"]) / cores
    peaks = [last[f"above_idle/{rank}"] for rank in range(ranks)]
    return Run(last["tokens"], step["step_seconds"] - model, model, peaks, last["above_idle/children"])
