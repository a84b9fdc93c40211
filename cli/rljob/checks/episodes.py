"""The lines of `rljob sample`: episodes on one device of this machine, with the built-in generator."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from rljob.checks.subject import Subject
from rljob_api.allocation import Layout
from rljob_api.errors import ManifestError
from rljob_api.plan import make_plan
from rljob_api.spec import RLJobSpec
from rljob_worker.core.stats import Stats
from rljob_worker.data.conversations import as_turns
from rljob_worker.data.loading import load_data
from rljob_worker.data.schedule import Schedule
from rljob_worker.modeling.loading import context_length, load_config, load_tokenizer
from rljob_worker.replicas.models import Models
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.create import sampling_of
from rljob_worker.rollouts.episode import Rules
from rljob_worker.rollouts.shared import SharedRollouts
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.training.context import Context
from rljob_worker.training.scoring import Scoring

_SHOWN = (
    "source",
    "row",
    "rendered_prompt",
    "messages",
    "images",
    "reward",
    "rewards",
    "truncated",
    "ending",
    "problem",
)


def sampled_episodes(subject: Subject, rows: int) -> Iterator[dict[str, Any]]:
    spec, role = _on_one_device(subject.spec), subject.data_sources()[0].role
    plan, actor, reporter = make_plan(spec), spec.models.actor, Reporter()
    assert plan.generation
    ranks = Ranks(device=torch.device("cuda:0" if spec.accelerator != "cpu" and torch.cuda.is_available() else "cpu"))
    with subject.model_sources() as sources:
        folder = sources.fetch(actor, "spec.models.actor", weights=False)
        tokenizer = load_tokenizer(folder, actor.trust_remote_code)
        context_tokens = context_length(load_config(folder, actor.trust_remote_code))
        data, sampling = load_data(spec, tokenizer, context_tokens), sampling_of(spec, folder, tokenizer)
        needed = (replica for replica in plan.replicas if replica.name == "actor" or replica.role == "reward")
        alone = tuple(replace(each, layout=Layout(), backend="hf", offloaded=False, calls=()) for each in needed)
        models = Models.load(spec, replace(plan, replicas=alone), sources, ranks, reporter, data.has_images)
        rules, schedule = (
            Rules(tokenizer, sampling.stop_token_ids, context_tokens, spec.seed),
            Schedule(data.train, spec),
        )
        parts = folder, sampling, rules, schedule, models.actor, data.has_images
        config = RolloutsConfig(spec, plan.generation, subject.assignment(""), ranks, reporter, *parts)
        scoring = Scoring(Context(spec, ranks, reporter, Stats(ranks), schedule.total_steps), models, tokenizer)
        with closing(SharedRollouts(config)) as rollouts:
            rollouts.publish(0)
            for dataset in [data.train] if role == "train" and data.train else data.eval.values():
                for own in dataset.source_rows().values():
                    groups = rollouts.finish(rollouts.start(dataset, own[:rows], 1, sampling))
                    for group in scoring.add_model_rewards(groups):
                        yield from map(_shown, scoring.lines(0, group))


def as_text(line: dict[str, Any]) -> str:
    """What was trained on has a star."""
    reward = "none" if line["reward"] is None else f"{line['reward']:g}"
    ending = f", broken: {line['problem']}" if "problem" in line else f", ended by {line['ending']}"
    text = [f"== {line['source']}, row {line['row']}: reward {reward}{ending}"]
    text += [f"  images:    {line['images']}"] if "images" in line else []
    for message in line["messages"]:
        calls = (call["function"] for call in message.get("tool_calls") or () if "function" in call)
        reasoning = [f"(reasoning) {message['reasoning_content']}"] if message.get("reasoning_content") else []
        said = [*reasoning, message["content"], *(f"-> {c['name']} {json.dumps(c['arguments'])}" for c in calls)]
        speaker = f"{'*' if message.get('trained') else ' '} {message['role']}:"
        text.append(f"{speaker:<13}" + "\n".join(filter(None, said)).replace("\n", "\n" + " " * 13))
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in "\n".join(text)) + "\n"


def _on_one_device(spec: RLJobSpec) -> RLJobSpec:
    if not spec.algorithm.generates:
        raise ManifestError(f"spec.algorithm.name: {spec.algorithm.name} samples nothing. Use `rljob data`.")
    fields = spec.model_copy(update={"allocation": "d1m1p1", "devices": None, "batch_size": 1}).as_written()
    algorithm = {key: value for key, value in fields["algorithm"].items() if key not in ("maxStaleness", "miniBatches")}
    return RLJobSpec.model_validate(fields | {"algorithm": algorithm, "generation": {}, "trainer": {}})


def _shown(line: dict[str, Any]) -> dict[str, Any]:
    reply = {"role": "assistant", "content": line["completion"], "trained": True}
    ending = "maxTokens" if line["truncated"] else "answer"
    line = {"messages": [*as_turns(line["prompt"], "user"), reply], "ending": ending} | line
    return {key: line[key] for key in _SHOWN if key in line}
