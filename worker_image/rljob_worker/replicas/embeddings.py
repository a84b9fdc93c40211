"""Checks, before any weights load, that each model can take the token ids that it will be given."""

from collections.abc import Iterator
from typing import Any

from rljob_api.plan import Plan
from rljob_api.vocabulary import Vocabulary, embeddings_of
from rljob_worker.data.loading import Data
from rljob_worker.modeling.loading import load_config, load_tokenizer
from rljob_worker.replicas.sources import ModelSources
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter


def check_embeddings(
    plan: Plan, sources: ModelSources, tokenizer: Any, data: Data, ranks: Ranks, reporter: Reporter
) -> None:
    """A collective. `tokenizer` is the actor's, which all but reward models share."""
    shared, actors = _vocabulary(tokenizer), sources.fetch(plan.replicas[0].model, "spec.models.actor", weights=False)
    scanned: set[int] = set()
    for field, replica in {replica.field: replica for replica in plan.replicas}.items():
        folder, trusted = sources.fetch(replica.model, field, weights=False), replica.model.trust_remote_code
        config = load_config(folder, trusted).to_dict()
        if replica.role == "reward":
            _vocabulary(load_tokenizer(folder, trusted)).check(field, config)
            continue
        if shared.check(field, config) and (embeddings := embeddings_of(config)) and embeddings not in scanned:
            scanned.add(embeddings)
            mine = next(_tokens_from(embeddings, data, ranks, reporter), None)
            for where, token in filter(None, ranks.all_gather(mine)):
                raise shared.refusal(field, embeddings, f" {where} needs `{tokenizer.decode([token])}`.")
        if folder != actors and (folder / "tokenizer.json").exists():
            own = load_tokenizer(folder, trusted).get_vocab()
            if any(own.get(token, index) != index for token, index in tokenizer.get_vocab().items()):
                reporter.warn(f"{field}: it reads the actor's token ids, but its own tokenizer numbers them otherwise.")


def _vocabulary(tokenizer: Any) -> Vocabulary:
    ids, added = tokenizer.get_vocab().values(), tokenizer.get_added_vocab().values()
    return Vocabulary.of(ids, added, [tokenizer.eos_token_id])


def _tokens_from(first: int, data: Data, ranks: Ranks, reporter: Reporter) -> Iterator[tuple[str, int]]:
    """In this rank's share of the rows, each with its row's place."""
    for dataset in (data.train, *data.eval.values()):
        for index in range(ranks.rank, len(dataset), ranks.size):
            reporter.progress("checking the rows' tokens")
            if (highest := max(int(ids.max()) for ids, _ in dataset.arrays(index))) >= first:
                yield dataset.row(index).where, highest
