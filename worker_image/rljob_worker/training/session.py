"""Builds a trainer rank's parts from the spec, cheapest checks first, and hands them to the loop."""

from collections.abc import Collection
from contextlib import ExitStack, closing
from typing import Any

from rljob_api.plan import make_plan
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_worker.algorithms.create import create_algorithm, needs_only_share
from rljob_worker.checkpoints.manager import Checkpoints
from rljob_worker.core.stats import Stats
from rljob_worker.data.dataset import Dataset
from rljob_worker.data.encoding import FORMAT_KEY
from rljob_worker.data.retirement import create_schedule
from rljob_worker.data.sharing import load_shared_data
from rljob_worker.modeling.loading import context_length, load_config, load_tokenizer
from rljob_worker.output.folder import OutputFolder
from rljob_worker.output.lines import METRICS, live_folder
from rljob_worker.output.origin import Origin, public_spec
from rljob_worker.replicas.embeddings import check_embeddings
from rljob_worker.replicas.end_tokens import taught_end_tokens
from rljob_worker.replicas.export import Exporter, actor_blueprint
from rljob_worker.replicas.models import Models
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.replicas.teacher import check_teacher
from rljob_worker.rewards.rules import check_rewards
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.create import create_rollouts, sampling_of
from rljob_worker.rollouts.episode import Rules
from rljob_worker.rollouts.playing import check_agent
from rljob_worker.runtime.outages import waiting_out_outages
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.training.backlog import Backlog
from rljob_worker.training.best import Best
from rljob_worker.training.checkpoint_evaluation import load_checkpoint_to_evaluate
from rljob_worker.training.context import Context
from rljob_worker.training.dealer import Dealer
from rljob_worker.training.evaluation import Evaluation, LossEvaluation, RewardEvaluation
from rljob_worker.training.feeds import DataFeed, Feed, SampleFeed
from rljob_worker.training.health import Health
from rljob_worker.training.hooks import Hooks
from rljob_worker.training.journal import Journal
from rljob_worker.training.loop import Loop
from rljob_worker.training.needs import check_needs
from rljob_worker.training.provenance.code import code_files, code_identity
from rljob_worker.training.provenance.lineage import Lineage
from rljob_worker.training.provenance.survey import survey
from rljob_worker.training.replay import Replay
from rljob_worker.training.scoring import Scoring
from rljob_worker.training.shipping import Shipping, check_push
from rljob_worker.training.trackers import Trackers
from rljob_worker.training.trainer import Trainer


def run_trainer(assignment: Assignment, spec: RLJobSpec, ranks: Ranks, reporter: Reporter) -> None:
    plan = make_plan(spec)
    with waiting_out_outages(reporter), ExitStack() as stack:
        output = stack.enter_context(closing(OutputFolder(assignment, spec, ranks, reporter)))
        sources = ModelSources(assignment, spec, output, ranks, reporter)
        check_needs(assignment, spec, plan, sources, ranks)
        actor = spec.models.actor
        folder = sources.fetch(actor, "spec.models.actor", weights=False)
        tokenizer = load_tokenizer(folder, actor.trust_remote_code)

        context_tokens = context_length(load_config(folder, actor.trust_remote_code))
        data = load_shared_data(spec, tokenizer, context_tokens, ranks, reporter)
        check_teacher(spec, sources, tokenizer, ranks, reporter)
        check_embeddings(plan, sources, tokenizer, data, ranks, reporter)
        schedule = create_schedule(data.train, spec)
        code = code_identity(code_files(spec))
        check_rewards(spec.rewards, *data.first_rows, has_environments=bool(spec.agent and spec.agent.environments))
        sampling = sampling_of(spec, folder, tokenizer)
        rules = Rules(tokenizer, sampling.stop_token_ids, context_tokens, spec.seed)
        if spec.agent and ranks.is_first:
            reporter.progress("loading the agent's code")
            check_agent(spec.agent, rules, reporter.warn)
        context = Context(spec, ranks, reporter, Stats(ranks, reporter.warn), schedule.total_steps)
        algorithm, hooks = create_algorithm(spec, context.stats), Hooks(context)
        trackers = stack.enter_context(closing(Trackers(context, assignment)))
        check_push(context)

        models = Models.load(spec, plan, sources, ranks, reporter, data.has_images)
        whole_folder = sources.fetch(actor, "spec.models.actor", weights=not actor.random_weights)
        inputs = survey(spec, plan, sources, data, code, ranks, reporter)
        lineage = Lineage(inputs, plan, output, reporter)
        if spec.resume_from and not spec.algorithm.trains and not spec.rehearsal:
            base = actor_blueprint(spec, whole_folder, data.has_images)
            load_checkpoint_to_evaluate(context, spec.resume_from, models.actor, base, inputs, output)
        trainer = Trainer(context, algorithm, models)
        divided = needs_only_share(algorithm) and models.has("actor_train")
        dealer = Dealer(ranks, models.engine("actor_train").place if divided else None)
        feed: Feed = DataFeed(context, data.train, schedule, dealer)
        evaluation: Evaluation = LossEvaluation(context, data.eval, trainer, dealer)
        if plan.generation:
            own = folder, sampling, rules, schedule, models.actor, data.has_images
            config = RolloutsConfig(spec, plan.generation, assignment, ranks, reporter, *own)
            rollouts = stack.enter_context(closing(create_rollouts(config)))
            scoring = Scoring(context, models, tokenizer)
            replay = Replay(spec.replay, hooks.select, schedule, spec.seed) if spec.replay else None
            feed = SampleFeed(context, rollouts, scoring, replay, dealer, schedule)
            evaluation = RewardEvaluation(context, data.eval, rollouts, sampling, scoring, hooks.post_process, dealer)

        shipping = None
        if spec.algorithm.trains:
            end_tokens: Collection[int] = sampling.stop_token_ids
            if ranks.is_first and not plan.generation:
                end_tokens = _end_tokens(spec, data.train, tokenizer)
            exporter = Exporter(spec, whole_folder, tokenizer, end_tokens, reporter.warn, ranks, data.has_images)
            address, revision = sources.address(actor) if ranks.is_first else ("", None)
            origin = Origin(
                job_name=assignment.job_name,
                spec=public_spec(spec),
                base=address,
                revision=revision,
                chat_template=tokenizer.chat_template,
                row_format=tokenizer.init_kwargs[FORMAT_KEY],
                end_tokens=sorted(end_tokens),
                sees_images=data.has_images,
            )
            shipping = Shipping(context, output, sources, models.actor, exporter, origin, lineage)

        health = Health(spec, is_chat=bool(tokenizer.chat_template and spec.data.apply_chat_template))
        journal = Journal(
            context, output, trackers, hooks.after_step, data.counts, health, live_folder(assignment) / METRICS
        )
        checkpoints = stack.enter_context(closing(Checkpoints(spec, output, ranks, reporter, data.train.fingerprint)))
        best = Best(context)
        parts = context, feed, trainer, Backlog(context, evaluation, journal, best), hooks.before_step, models.trained
        Loop(*parts, checkpoints, lineage, output, best, shipping).run()
        output.finish()


def _end_tokens(spec: RLJobSpec, rows: Dataset, tokenizer: Any) -> set[int]:
    if spec.algorithm.name == "rewardModel":
        return set()
    return taught_end_tokens(rows, {*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids})
