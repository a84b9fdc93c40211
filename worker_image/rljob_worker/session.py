"""Builds a trainer rank's parts from the spec, cheapest checks first, and hands them to the loop."""

from contextlib import ExitStack, closing

from rljob_api.plan import make_plan
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_worker.checkpoints.manager import Checkpoints
from rljob_worker.data.loading import load_data
from rljob_worker.data.schedule import Schedule
from rljob_worker.loop import Loop
from rljob_worker.modeling.loading import context_length, load_config, load_tokenizer
from rljob_worker.models import Models
from rljob_worker.output.folder import OutputFolder
from rljob_worker.ranks import Ranks
from rljob_worker.reporting import Reporter
from rljob_worker.rewards.rules import check_rewards
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.create import create_rollouts, sampling_of
from rljob_worker.sources import ModelSources


def run_trainer(assignment: Assignment, spec: RLJobSpec, ranks: Ranks, reporter: Reporter) -> None:
    plan = make_plan(spec)
    with ExitStack() as stack:
        output = stack.enter_context(closing(OutputFolder(assignment, spec, ranks)))
        sources = ModelSources(assignment, spec, output, ranks, reporter)
        actor = spec.models.actor
        folder = sources.fetch(actor, "spec.models.actor", weights=False)
        tokenizer = load_tokenizer(folder, actor.trust_remote_code)

        reporter.progress("reading the data")
        data = load_data(spec, tokenizer, context_length(load_config(folder, actor.trust_remote_code)))
        schedule = Schedule(data.train, spec)
        check_rewards(spec.rewards)

        models = Models.load(spec, plan, sources, ranks, reporter)
        rollouts = None
        if plan.generation:
            sampling = sampling_of(spec, folder, tokenizer)
            config = RolloutsConfig(
                spec, plan.generation, assignment, ranks, reporter, folder, sampling, schedule, models.actor_weights
            )
            rollouts = stack.enter_context(closing(create_rollouts(config)))
        checkpoints = stack.enter_context(closing(Checkpoints(spec, output, ranks, reporter, data.train.fingerprint)))
        Loop(spec, tokenizer, data, schedule, models, rollouts, output, checkpoints, ranks, reporter).run()
