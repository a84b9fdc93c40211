"""On-policy distillation, from a teacher on the trainer's devices and from one behind a url."""

import json
from statistics import fmean

import pytest
import torch

from rljob_api.errors import ManifestError, UserError
from rljob_api.spec.models import TeacherSpec
from rljob_api.validation import parse_spec
from rljob_worker.core.batch import Batch
from rljob_worker.data.loading import load_data
from rljob_worker.replicas.teacher import ServedTeacher
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.training.session import run_trainer
from tests.algorithms.steps import Plain, assignment_in, rollouts_of, step_spec, train_step
from tests.algorithms.test_policy_gradient import frozen_logprobs, grpo_advantages, plain_policy_loss, train_each
from tests.algorithms.toy import toy_spec
from tests.support.endpoints import answering, served
from tests.support.jobs import read_rows, run_job, write_rows
from tests.support.ranks import run_ranks
from tests.support.tiny import completed, plain_logprobs, plain_model, random_groups, tiny_model, tiny_tokenizer
from tests.training.test_resume import run_attempts


def echoing(folder, shift=0):
    """As vLLM answers with `echo`. With `shift`, its tokenizer numbers the tokens otherwise."""
    model, tokenizer = plain_model(folder), tiny_tokenizer()

    def answer(body):
        ids = body["prompt"]
        logprobs = plain_logprobs(model, completed(ids[:1], ids[1:])).tolist()
        text = tokenizer.decode([each + shift for each in ids]) + "!"
        choice = {"text": text, "logprobs": {"token_logprobs": [None, *logprobs, -1.0]}}
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}

    return answer


def distill_spec(actor, teacher, settings=(), **fields):
    spec = step_spec(actor, {"name": "distill", **dict(settings)}, {"teacher": "any"}, **fields).as_written()
    return parse_spec(spec | {"models": spec["models"] | {"teacher": teacher}})


def plain_distill(settings, actor, teacher, rollouts, with_rewards):
    old, theirs = frozen_logprobs(actor, rollouts), frozen_logprobs(teacher, rollouts)
    rewarded = grpo_advantages(settings, rollouts, [torch.zeros(1)] * len(rollouts))
    weight = settings.get("teacherWeight", 1)
    advantages = [with_rewards * each + weight * (t - o) for each, t, o in zip(rewarded, theirs, old, strict=True)]
    kept = [rollout for rollout in rollouts if not (settings.get("maskTruncated") and rollout.truncated)]
    plain = Plain(actor)
    for _ in range(settings.get("updateEpochs", 1)):
        plain.update(plain_policy_loss(settings, plain.model, kept, advantages, old, old))
    return plain, (torch.cat(old) - torch.cat(theirs)).mean().item()


@pytest.mark.parametrize(
    ("settings", "with_rewards", "stale"),
    [
        ({}, False, False),
        ({"teacherWeight": 0.3, "maskTruncated": True}, True, False),
        ({"updateEpochs": 2}, True, True),
    ],
)
def test_the_gradient_equals_the_plain_computation(actor, other_model, settings, with_rewards, stale):
    rollouts, batch = rollouts_of(actor, stale)
    if not with_rewards:  # as the feed gives it
        batch = batch.with_per_sequence(reward=torch.zeros(len(batch), dtype=torch.float64))
    fields = {} if with_rewards else {"rewards": []}
    step = train_step(Ranks(), distill_spec(actor, {"path": str(other_model)}, settings, **fields), batch)
    plain, kl = plain_distill(settings, actor, other_model, rollouts, with_rewards)
    plain.assert_equals(step)
    assert step.metrics["teacher_kl"] == pytest.approx(kl, abs=1e-5)


def test_on_two_ranks_a_url_gives_the_same_gradient_and_each_sequence_is_sent_once(actor, other_model):
    rollouts, batch = rollouts_of(actor)
    with answering(echoing(other_model)) as server:
        teachers = {"path": str(other_model)}, {"url": server.url, "model": "big"}
        steps = run_ranks(2, train_each, [distill_spec(actor, each, allocation="d2") for each in teachers], batch)
    plain, _ = plain_distill({}, actor, other_model, rollouts, True)
    for step in (*steps[0], *steps[1]):
        plain.assert_equals(step)
    assert sorted(request["prompt"] for request in server.requests) == sorted(each.tokens.ids for each in rollouts)
    assert {request["path"] for request in server.requests} == {"/v1/completions"}


def test_its_expected_gradient_is_that_of_the_exact_kl_divergence(actor, other_model):
    """Every first token is a sample, and its importance weight its probability."""
    model, prompt, count = plain_model(actor), [9, 8, 7], len(tiny_tokenizer())
    own, theirs = (
        each(torch.tensor([prompt])).logits[0, -1].log_softmax(-1) for each in (model, plain_model(other_model))
    )
    (own.exp() * (own - theirs.detach())).sum().backward()
    batch = Batch.of([[completed(prompt, [token]) for token in range(count)]])
    uniform = torch.full([count], 1 / count).log()
    batch = batch.with_per_token(sampled_logprobs=uniform, staleness=torch.ones(count, dtype=torch.long))
    batch = batch.with_per_sequence(reward=torch.zeros(count, dtype=torch.float64))
    settings, fields = {"importanceWeightCap": 1000}, {"rewards": [], "maxTokensPerMicroBatch": 2000}
    step = train_step(Ranks(), distill_spec(actor, {"path": str(other_model)}, settings, **fields), batch)
    exact = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm().item()
    assert step.metrics["grad_norm"] == pytest.approx(exact, rel=1e-3)


def job_spec(folder, actor, teacher, **fields):
    spec = toy_spec(folder, str(actor), "distill", **{"steps": 1, "rewards": []} | fields)
    return spec | {"models": spec["models"] | {"teacher": teacher}}


def test_a_job_without_rewards_learns_and_logs_the_kl(tmp_path, actor):
    teacher = tiny_model(tmp_path / "teacher", seed=1, hidden_size=48, initializer_range=0.3)
    fields = {"steps": 8, "evaluation": {"samplesPerPrompt": 64}, "logging": {"samplesPerStep": 32}}
    result = run_job(job_spec(tmp_path, actor, {"path": teacher}, **fields), tmp_path)
    first, *steps = result.metrics
    assert steps[-1]["eval/teacher_kl"] == steps[-1]["eval/held/teacher_kl"] < first["eval/teacher_kl"]
    assert not [name for line in result.metrics for name in line if "reward" in name or "pass@" in name]
    lines = read_rows(result.folder / "evaluation/step-0.jsonl") + result.samples
    assert {line["reward"] for line in lines} == {None}
    advantage = fmean(line["advantage"] for line in result.samples if line["step"] == 1)
    assert advantage == pytest.approx(-steps[0]["teacher_kl"], rel=0.05)
    assert not [warning for warning in result.status.warnings if "nothing to learn" in warning]


def test_a_sample_that_no_reward_applies_to_learns_from_the_teacher_alone(tmp_path, actor, other_model):
    code = "def some(prompts, **_): return [n if n and prompt == 'ab' else None for n, prompt in enumerate(prompts)]"
    rewards = [{"type": "python", "function": "toy:some"}]
    algorithm = {"name": "distill", "samplesPerPrompt": 4, "advantageScale": "batch"}
    spec = toy_spec(tmp_path, str(actor), algorithm, code, steps=1, batchSize=2, rewards=rewards)
    spec["models"]["teacher"] = {"path": str(other_model)}
    spec["data"] = {"train": spec["data"]["train"], "shuffle": False}
    for name, fields in (
        ("both", {}),
        ("teacher", {"rewards": [], "algorithm": {"name": "distill", "samplesPerPrompt": 4}}),
    ):
        run_attempts(Ranks(), spec | fields, tmp_path, name, [])
    both, teacher = (read_rows(tmp_path / name / "samples.jsonl") for name in ("both", "teacher"))
    added = [line["advantage"] - alone["advantage"] for line, alone in zip(both, teacher, strict=True)]
    assert added == pytest.approx([0, -1, 0, 1, 0, 0, 0, 0], abs=1e-3)


def test_rows_without_an_answer_are_left_to_the_teacher(tmp_path):
    spec = job_spec(tmp_path, "small", {"path": "larger"}, rewards=[{"type": "math"}])
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "1 + 1", "answer": "2"}, {"prompt": "Hello"}])
    assert len(load_data(parse_spec(spec | {"data": {"train": [{"path": rows}]}}), tiny_tokenizer(), 512).train) == 2


def refusal(folder, actor, teacher, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(UserError) as caught:
        run_trainer(assignment_in(folder), parse_spec(job_spec(folder, actor, teacher)), Ranks(), Reporter())
    assert caught.value.reason == "InvalidTeacher"
    return str(caught.value)


def test_a_teacher_that_reads_the_ids_otherwise_is_refused(tmp_path, actor, monkeypatch):
    file = tiny_model(tmp_path / "teacher") / "tokenizer.json"
    rules = json.loads(file.read_text())
    numbers = rules["model"]["vocab"]
    numbers["a"], numbers["b"] = numbers["b"], numbers["a"]
    file.write_text(json.dumps(rules))
    assert f"`a`, is {numbers['a']} to it" in refusal(tmp_path, actor, {"path": "teacher"}, monkeypatch)
    with answering(echoing(actor, shift=1)) as server:
        assert "it reads the actor's tokens" in refusal(tmp_path, actor, {"url": server.url, "model": "m"}, monkeypatch)


def test_a_teacher_that_cannot_take_every_sample_is_refused(tmp_path, actor, monkeypatch):
    short, wide = tiny_model(tmp_path / "short", max_position_embeddings=64), tiny_model(tmp_path / "w", vocab_size=300)
    assert "Set data.maxTokens to 64" in refusal(tmp_path, actor, {"path": str(short)}, monkeypatch)
    assert "the actor can sample 300" in refusal(tmp_path, wide, {"path": str(actor)}, monkeypatch)


def test_a_url_that_echoes_nothing_is_refused_and_an_outage_is_retried():
    reply = {"choices": [{"text": "x", "logprobs": {"token_logprobs": [-1.0]}}], "usage": {"prompt_tokens": 3}}
    for answer, error in ((reply, UserError), ((503, "busy"), ConnectionError)):
        with (
            answering(lambda _, answer=answer: answer) as server,
            pytest.raises(error, match=r"^spec\.models\.teacher"),
        ):
            teacher = ServedTeacher(TeacherSpec(url=server.url, model="m", retries=0), Ranks(), Reporter())
            teacher.logprobs(Batch.of([[completed([1, 2], [3])]]))


URL = {"url": "http://teacher/v1", "model": "big"}


@pytest.mark.parametrize(
    ("teacher", "fields", "message"),
    [
        (None, {}, "models.teacher: distill needs one"),
        (URL, {"algorithm": {"name": "grpo"}, "rewards": [{"type": "math"}]}, "models.teacher: grpo has none"),
        (URL | {"path": "big"}, {}, "teacher.path: is for a teacher without a url"),
        ({"path": "big", "tokenEnv": "KEY"}, {}, "teacher.tokenEnv: is for a teacher with a url"),
        ({"url": URL["url"]}, {}, "teacher.model: is required"),
        (URL, {"sampling": {"temperature": 0.7}}, "sampling.temperature: a teacher's url"),
        (URL, {"evaluation": {"temperature": 0}}, "evaluation.temperature: the KL is measured"),
        (URL, {"algorithm": {"name": "distill", "resampleRounds": 1}}, "resampleRounds: the job has no rewards"),
    ],
)
def test_what_cannot_work_is_refused_in_the_manifest(tmp_path, teacher, fields, message):
    with pytest.raises(ManifestError, match=message):
        parse_spec(job_spec(tmp_path, "small", teacher) | fields)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_real_server_gives_the_teachers_probabilities(tmp_path, backend, monkeypatch):
    folder = tiny_model(tmp_path / "teacher", hidden_size=128, head_dim=32)
    monkeypatch.setenv("TEACHER_KEY", "sesame")
    groups = random_groups([(5, 3, 9), (40, 7, 7)])
    with served(backend, folder, "sesame", tmp_path / "server.log") as url:
        teacher = ServedTeacher(TeacherSpec(url=url, model="served", token_env="TEACHER_KEY"), Ranks(), Reporter())
        teacher.check(tiny_tokenizer())
        found = [teacher.logprobs(Batch.of(groups)) for _ in range(2)]  # the second may come from its prefix cache
    expected = torch.cat([plain_logprobs(plain_model(folder), each) for group in groups for each in group])
    torch.testing.assert_close(found, [expected.detach()] * 2, rtol=0, atol=2e-3)
