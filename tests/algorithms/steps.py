"""Trains real engines on batches that a test has made, and the same model plainly, to compare the two."""

import tempfile
from dataclasses import dataclass, replace

import torch

from rljob_api.plan import make_plan
from rljob_api.protocol import Assignment
from rljob_api.validation import parse_spec
from rljob_worker.algorithms.create import create_algorithm
from rljob_worker.core.batch import Batch
from rljob_worker.core.stats import Stats
from rljob_worker.output.folder import OutputFolder
from rljob_worker.replicas.models import Models
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.training.context import Context
from rljob_worker.training.dealer import Dealer
from rljob_worker.training.trainer import Trainer
from tests.support.shares import divided
from tests.support.tiny import plain_logprobs, plain_model, random_groups

# With so large an epsilon AdamW moves a weight by about rate * gradient, so equal weights mean equal gradients.
RATE = 0.2
OPTIMIZER = {"learningRate": RATE, "epsilon": 1.0, "maxGradNorm": 0}
MAX_NEW_TOKENS = 9


def step_spec(actor, algorithm, models=None, **fields):
    spec = {
        "algorithm": algorithm,
        "models": {"actor": {"path": str(actor), "optimizer": OPTIMIZER}}
        | {role: {"path": str(folder)} for role, folder in (models or {}).items()},
        "data": {"train": [{"path": "unread.jsonl"}]},
        "maxTokensPerMicroBatch": 24,
    }
    if algorithm["name"] in ("grpo", "ppo", "onlineDpo", "distill"):
        spec |= {"rewards": [{"type": "math"}], "sampling": {"maxNewTokens": MAX_NEW_TOKENS}}
    return parse_spec(spec | fields)


def assignment_in(folder):
    names = {"spec_file": f"{folder}/spec.json", "outcome_file": f"{folder}/outcome.json", "scratch": str(folder)}
    return Assignment(role="trainer", job_name="test", job_uid="1", output=f"{folder}/output", **names)


@dataclass
class Step:
    metrics: dict
    weights: dict  # by trained model, then by name
    updates: list  # the batch of each
    shares: list


def train_step(ranks, spec, batch):
    """`batch` may be a function of a Dealer."""
    with tempfile.TemporaryDirectory() as folder:
        assignment, reporter = assignment_in(folder), Reporter()
        sources = ModelSources(assignment, spec, OutputFolder(assignment, spec, ranks), ranks, reporter)
        models = Models.load(spec, make_plan(spec), sources, ranks, reporter)
    context = Context(spec, ranks, reporter, Stats(ranks), 100)
    algorithm, updates = create_algorithm(spec, context.stats), []
    measure = algorithm.measure
    algorithm.measure = lambda update, outputs: (updates.append(_facts(update.batch)), measure(update, outputs))
    place = models.engine("actor_train").place
    batch = batch(Dealer(ranks, place)) if callable(batch) else divided(batch, place, ranks)
    Trainer(context, algorithm, models).train(1, batch)
    weights = {role: {n: w.clone() for n, w in engine.weights()} for role, engine in models.trained.items()}
    return Step(context.stats.collect(), weights, updates, models.engine("actor_train").data_parallel_shares(batch))


def _facts(share):
    return replace(share, ranks=None)  # a process group cannot be sent to the test


class Plain:
    """A transformers model and torch's AdamW."""

    def __init__(self, folder, head="language"):
        self.model = plain_model(folder, head)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=RATE, eps=1.0, weight_decay=0)
        self.losses, self.norms = [], []

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.losses.append(loss.item())
        self.norms.append(torch.cat([weight.grad.flatten() for weight in self.model.parameters()]).norm().item())
        self.optimizer.step()

    def assert_equals(self, step, role="actor"):
        prefix = "" if role == "actor" else f"{role}/"
        assert min(self.norms) > 1e-2, "the case has no gradient to compare"
        for name, values in (("loss", self.losses), ("grad_norm", self.norms)):
            torch.testing.assert_close(step.metrics[prefix + name], sum(values) / len(values), rtol=1e-4, atol=1e-5)
        expected = {name: weight.detach() for name, weight in self.model.named_parameters()}
        torch.testing.assert_close(step.weights[role], expected, rtol=0, atol=3e-6)


def plain_entropies(model, sequence):
    logits = model(torch.tensor([sequence.ids])).logits[0, :-1]
    return torch.distributions.Categorical(logits=logits).entropy()[torch.tensor(sequence.loss_mask[1:])]


@dataclass
class Rollout:
    index: int
    group: int
    tokens: object
    reward: float
    truncated: bool
    sampled: torch.Tensor
    staleness: torch.Tensor


SHAPES = [(4, 3, 9, 1, 5), (7, 6, 2, 4), (3, 5, 5, 2), (5, 9, 4, 7)]
REWARDS = [[1.0, 0.0, 0.25, 2.0], [0.5, -1.0, 0.5], [0.35, 0.35, 0.35], [0.0, 1.0, 3.0]]


def rollouts_of(actor, stale=False, shapes=SHAPES, rewards=REWARDS):
    """Samples of uneven lengths, and their batch. A stale one's first two tokens come from another policy."""
    model, groups, rollouts = plain_model(actor), random_groups(shapes), []
    noise = torch.Generator().manual_seed(0)
    for group, (sequences, group_rewards) in enumerate(zip(groups, rewards, strict=True)):
        for tokens, reward in zip(sequences, group_rewards, strict=True):
            logprobs = plain_logprobs(model, tokens).detach()
            staleness = (torch.arange(len(logprobs)) < 2).long() * 2 * stale
            sampled = logprobs + torch.randn(len(logprobs), generator=noise) * (staleness > 0)
            truncated = len(logprobs) == MAX_NEW_TOKENS
            rollouts.append(Rollout(len(rollouts), group, tokens, reward, truncated, sampled, staleness))
    batch = Batch.of(groups).with_per_token(
        sampled_logprobs=torch.cat([rollout.sampled for rollout in rollouts]),
        staleness=torch.cat([rollout.staleness for rollout in rollouts]),
    )
    return rollouts, batch.with_per_sequence(
        reward=torch.tensor([rollout.reward for rollout in rollouts], dtype=torch.float64),
        truncated=torch.tensor([rollout.truncated for rollout in rollouts]),
        index=torch.arange(len(rollouts)),
    )
