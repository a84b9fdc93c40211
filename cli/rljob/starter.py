"""The manifests that `rljob init` writes. Each teaches a small model the same toy task: to like films."""

import json
import re
from dataclasses import dataclass
from string import Template
from textwrap import indent

from rljob_api.errors import ManifestError, suggest
from rljob_api.spec.job import MAX_NAME_LENGTH, NAME_PATTERN

_MANIFEST = Template("""\
# $about
#
#   rljob plan FILE      checks it and shows what it would take
#   rljob run FILE       runs it on this machine
#   rljob submit FILE    runs it on a cluster
#
# `kubectl explain rljob.spec` describes every field.
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: "$name"
spec:
  algorithm:
    name: $algorithm$settings
  # Devices, as data x tensor x pipeline parallelism: d4m2p1 takes eight. On a CPU a device is a process.$servers
  allocation: d1m1p1
  models:
    actor:
      path: distilbert/distilgpt2 # a hub name or a folder; `fromJob: NAME` takes another job's result$optimizer$teacher
  data:
    $part:
      - path: rows.jsonl # a file, a URL or a hub name such as openai/gsm8k$training$rewards$sampling
  files: ["$name-files"] # ConfigMaps laid out in the working directory
  # accelerator: nvidia.com/gpu # or cpu; left out, the cluster's default, or what this machine has
  # envFrom: [{secretRef: {name: hf-token}}] # for gated models
  # storage: {claimName: training} # or {uri: "s3://bucket/runs"}; left out, the job gets a new claim
---
# Small files can also lie beside the manifest: `rljob submit` packs those that it names.
apiVersion: v1
kind: ConfigMap
metadata:
  name: "$name-files"
data:
$files""")

_OPTIMIZER = """
      optimizer: {learningRate: 5.0e-5} # about 1.0e-6 suits a large model
      # lora: {rank: 16} # trains adapters only"""
_TRAINING = """
    # eval: [{path: held_out.jsonl}] # scored before and after training
  steps: 10 # or epochs
  batchSize: 4 # data rows in each step, over all devices
  checkpoint: {everySteps: 5, keep: 2} # a restart goes on from the newest
  forgiveFailuresAfterCheckpoint: true # so backoffLimit (3) ends only a job that keeps failing at the same place"""
_SERVERS = "\n  # With vllm.d4m1p1+d4m1p1, four vLLM servers generate while four more devices train."
_TEACHER = """
    teacher: # it must have the actor's tokenizer
      path: openai-community/gpt2 # or `url` and `model`, for one that vLLM or SGLang serves"""
_REWARDS = """
  rewards: # their weighted sum is the reward
    - {type: python, function: "my_rewards:praise"}
    # - {type: math} # checks the final answer against the row's `answer` column"""
_SAMPLING = """
  sampling: {maxNewTokens: 16, temperature: 1.0}"""
_REWARD = '''\
WORDS = ("good", "great", "best", "love", "fun", "well", "very")


def praise(completions, **columns):
    """One number for each completion. The rows' other columns arrive as lists too."""
    return [float(any(word in completion.lower() for word in WORDS)) for completion in completions]
'''
_REVIEWS = [
    ("The plot was", " gripping from start to finish.", " dull from start to finish."),
    ("I thought the cast was", " wonderful.", " wooden."),
    ("The ending felt", " moving and earned.", " rushed and cheap."),
    ("Overall the movie is", " a joy to watch.", " a waste of an evening."),
    ("The soundtrack was", " beautiful.", " grating."),
    ("The script is", " sharp and funny.", " lazy and flat."),
    ("The special effects were", " stunning.", " laughable."),
    ("This sequel is", " even better than the first.", " far worse than the first."),
]


@dataclass(frozen=True)
class _Starter:
    about: str
    settings: tuple[str, ...] = ()
    columns: tuple[str, ...] = ("prompt",)


_PAIRS = ("prompt", "chosen", "rejected")
_BETA = "beta: 0.1 # higher keeps the model closer to where it started"
_KL = "klCoefficient: 0.02 # keeps the text close to the starting model's; 0 loads no reference model"
STARTERS = {
    "grpo": _Starter(
        "GRPO: sample several completions of each prompt, and move toward those with the higher rewards.",
        ("samplesPerPrompt: 8 # they are compared with each other", _KL),
    ),
    "ppo": _Starter(
        "PPO: sample completions, and move toward those that beat a learned critic's estimate.",
        ("samplesPerPrompt: 4", _KL),
    ),
    "onlineDpo": _Starter(
        "Online DPO: sample completions of each prompt, and prefer the best to the worst.",
        ("samplesPerPrompt: 4", _BETA),
    ),
    "distill": _Starter(
        "On-policy distillation: sample completions, and move toward the tokens that a teacher finds likelier.",
        ("samplesPerPrompt: 4",),
    ),
    "sft": _Starter("Supervised fine-tuning: learn to write each row's completion.", (), ("prompt", "completion")),
    "dpo": _Starter("DPO: learn to prefer each row's chosen completion to its rejected one.", (_BETA,), _PAIRS),
    "rewardModel": _Starter("A reward model: learn to score chosen completions above rejected ones.", (), _PAIRS),
    "eval": _Starter(
        "Evaluation: sample completions and score them, without training.",
        ("samplesPerPrompt: 4 # gives pass@1 to pass@4",),
    ),
}


def starter_manifest(algorithm: str, name: str | None = None) -> str:
    if algorithm not in STARTERS:
        raise ManifestError(f"there is no algorithm `{algorithm}`. {suggest(algorithm, STARTERS)}")
    if name is None:
        name = "my-" + re.sub("([A-Z])", r"-\1", algorithm).lower()
    if not re.fullmatch(NAME_PATTERN, name) or len(name) > MAX_NAME_LENGTH:
        raise ManifestError(
            f"--name: use at most {MAX_NAME_LENGTH} lower-case letters, digits and hyphens, as in my-job."
        )
    starter = STARTERS[algorithm]
    samples, trains = starter.columns == ("prompt",), algorithm != "eval"
    rewarded = samples and algorithm != "distill"
    rows = "".join(json.dumps(dict(zip(starter.columns, review, strict=False))) + "\n" for review in _REVIEWS)
    files = {"rows.jsonl": rows} | ({"my_rewards.py": _REWARD} if rewarded else {})
    return _MANIFEST.substitute(
        about=starter.about,
        name=name,
        algorithm=algorithm,
        settings="".join(f"\n    {setting}" for setting in starter.settings),
        servers=_SERVERS if samples and trains else "",
        optimizer=_OPTIMIZER if trains else "",
        part="train" if trains else "eval",
        training=_TRAINING if trains else "",
        teacher=_TEACHER if algorithm == "distill" else "",
        rewards=_REWARDS if rewarded else "",
        sampling=_SAMPLING if samples else "",
        files="".join(f"  {key}: |\n{indent(text, '    ')}" for key, text in files.items()),
    )
