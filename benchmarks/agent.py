"""One TRL environment with slow tools, on RLJob and on TRL. The model is tiny, so this measures waiting."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import agent_environment
from tests.support.agents import agent_spec

ROWS, SAMPLES, TURNS, STEPS = 2, 8, 4, 2
_RESPONSES = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "</s>", "content": "text"},
    },
}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {"type": "python", "factory": f"{agent_environment.__file__}:Walk"}
        spec = agent_spec(folder, {"environments": [environment], "maxTurns": TURNS}, batchSize=ROWS, steps=STEPS)
        spec["algorithm"]["samplesPerPrompt"] = SAMPLES
        manifest = {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": "walk"}, "spec": spec}
        (folder / "job.yaml").write_text(json.dumps(manifest))
        settings = folder / "caller/tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"response_template": _RESPONSES}))
        rates = {}
        for side, command in {"RLJob": ["rljob", "run", "job.yaml", "--output", "RLJob"], "TRL": [__name__]}.items():
            path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            done = subprocess.run([sys.executable, "-m", *command], cwd=folder, env=os.environ | path,
                                  capture_output=True, text=True, check=False)  # fmt: skip
            if done.returncode:
                raise SystemExit(f"{done.stdout[-2000:]}{done.stderr[-2000:]}\n{side} failed")
            lines = [json.loads(line) for line in (folder / side / "metrics.jsonl").read_text().splitlines()]
            rates[side] = 3600 * ROWS * SAMPLES / statistics.mean(line["step_seconds"] for line in lines)
            calls = statistics.mean(line["agent/calls"] for line in lines)
            print(f"{side:<6} {rates[side]:.0f} episodes an hour, with {calls:.2f} calls each", flush=True)
    print(f"RLJob plays {rates['RLJob'] / rates['TRL']:.1f} times as many episodes an hour as TRL")


def _train_with_trl() -> None:
    import datasets
    import trl

    from benchmarks.trl_side import StepLog

    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    config = trl.GRPOConfig(
        output_dir="TRL",
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        per_device_train_batch_size=ROWS * SAMPLES,
        num_generations=SAMPLES,
        temperature=0.7,
        max_tool_calling_iterations=TURNS - 1,
        max_completion_length=256,
        use_cpu=True,
        bf16=False,
    )
    log, dataset = StepLog(ROWS * SAMPLES), datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(
        "caller", args=config, train_dataset=dataset, environment_factory=agent_environment.Walk, callbacks=[log]
    )
    trainer.train()
    calls = [line["tools/call_frequency"] for line in trainer.state.log_history if "loss" in line]
    lines = (line | {"agent/calls": count} for line, count in zip(log.lines, calls, strict=True))
    Path("TRL/metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


if __name__ == "__main__":
    _train_with_trl()
