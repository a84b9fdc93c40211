"""RLJob with its defaults and then TRL with its best settings, on the same rows, model and cores."""

import statistics

from benchmarks.process_memory import GIB
from benchmarks.runs import Measurement, manifest_of, run_rljob, run_trl
from benchmarks.workloads import UNITS, Trial, gsm8k_trial
from rljob_api.dimensions import Dimensions
from rljob_api.memory import estimate_memory
from rljob_api.plan import make_plan
from rljob_api.validation import parse_job


def compare(trial: Trial) -> None:
    print(f"{trial.algorithm}: {UNITS[trial.algorithm]} a second, over {trial.steps} whole steps", flush=True)
    ours = run_rljob(trial)
    print(f"RLJob  {ours}; {_beside_estimate(trial, ours)}", flush=True)
    if trial.profiled:  # before TRL, whose failure must not take these with it
        step = ours.steps[-2]
        shown = (f"{name} {value:.3g}" for name, value in step.items() if name.startswith(("time/", "logprob_")))
        print(f"MFU {step['mfu']:.1%} in the update", ", ".join(shown), *ours.warnings, ours.profile, sep="\n")
    theirs = run_trl(trial)
    print(f"TRL    {theirs}")
    speed, memory = ours.rate / theirs.rate, ours.peak_bytes / theirs.peak_bytes
    print(f"RLJob has {speed:.2f} times TRL's speed and {memory:.2f} of its peak memory", flush=True)


def tenfold() -> None:
    """The same rows as ten steps of the grpo workload, and as one step. Later rows get longer completions."""
    seconds = []
    for steps, scale in ((10, 1), (1, 10)):
        trial = gsm8k_trial("grpo", steps, scale)
        run = run_rljob(trial)
        seconds.append(statistics.mean(step["step_seconds"] for step in run.steps))
        tokens = statistics.mean(step["completion_tokens"] for step in run.steps)
        size = f"a step of {trial.batch_size} rows and {tokens:.0f} completion tokens: {seconds[-1]:.1f} s"
        print(f"{size}, {run.peak_bytes / GIB:.2f} GiB; {_beside_estimate(trial, run)}", flush=True)
    print(f"Ten times the batch takes {seconds[1] / seconds[0]:.2f} times as long")


def sizes_of(trial: Trial) -> Dimensions:
    import transformers

    sizes = Dimensions.read(transformers.AutoConfig.from_pretrained(trial.model).to_dict())
    assert sizes is not None
    return sizes


def _beside_estimate(trial: Trial, run: Measurement) -> str:
    spec = parse_job(manifest_of(trial)).spec
    plan = make_plan(spec)
    sizes = dict.fromkeys((replica.name for replica in plan.replicas), sizes_of(trial))
    estimate = estimate_memory(spec, plan, sizes, 80 * GIB if trial.on_gpu else None)["trainer"]
    return f"`rljob plan` estimates {estimate / GIB:.2f} GiB, {estimate / run.peak_bytes:.2f} of that"
