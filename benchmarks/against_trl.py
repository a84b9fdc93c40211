"""RLJob with its defaults and then TRL with its best settings, on the same rows, model and cores."""

from benchmarks.process_memory import GIB
from benchmarks.runs import Measurement, manifest_of, run_rljob, run_trl
from benchmarks.workloads import UNITS, Trial, gsm8k_trial
from rljob_api.dimensions import Dimensions
from rljob_api.memory import estimate_memory
from rljob_api.plan import make_plan
from rljob_api.validation import parse_job


def compare(trial: Trial) -> tuple[Measurement, Measurement]:
    print(f"{trial.algorithm}: {UNITS[trial.algorithm]} a second, over {trial.steps} whole steps", flush=True)
    ours = run_rljob(trial)
    print(f"RLJob  {ours}; {_beside_estimate(trial, ours)}", flush=True)
    theirs = run_trl(trial)
    print(f"TRL    {theirs}")
    speed, memory = ours.rate / theirs.rate, ours.peak_bytes / theirs.peak_bytes
    print(f"RLJob has {speed:.2f} times TRL's speed and {memory:.2f} of its peak memory", flush=True)
    return ours, theirs


def tenfold() -> None:
    """One step of the grpo workload, and one of ten times as many rows."""
    seconds, tokens = [], []
    for scale in (1, 10):
        trial = gsm8k_trial("grpo", steps=1, scale=scale)
        run = run_rljob(trial)
        seconds.append(run.steps[0]["step_seconds"])
        tokens.append(run.steps[0]["completion_tokens"])
        size = f"{trial.batch_size} rows, {tokens[-1]} completion tokens"
        print(
            f"{size}: {seconds[-1]:.0f} s, {run.peak_bytes / GIB:.2f} GiB; {_beside_estimate(trial, run)}", flush=True
        )
    print(f"{tokens[1] / tokens[0]:.1f} times the tokens take {seconds[1] / seconds[0]:.1f} times as long")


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
