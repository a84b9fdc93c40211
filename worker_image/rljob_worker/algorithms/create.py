"""From `spec.algorithm.name` to an Algorithm."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rljob_api.errors import UserError
from rljob_api.spec import RLJobSpec
from rljob_worker.algorithms.base import Algorithm
from rljob_worker.algorithms.distill import Distill
from rljob_worker.algorithms.dpo import Dpo
from rljob_worker.algorithms.grpo import Grpo
from rljob_worker.algorithms.online_dpo import OnlineDpo
from rljob_worker.algorithms.ppo import Ppo
from rljob_worker.algorithms.reward_model import RewardModel
from rljob_worker.algorithms.sft import Sft
from rljob_worker.core.stats import Stats
from rljob_worker.data.values import as_on_a_cluster
from rljob_worker.replicas.models import Models
from rljob_worker.runtime.user_code import describe_error, load_attribute

BUILT_IN: dict[str, type[Algorithm]] = {
    "sft": Sft,
    "dpo": Dpo,
    "rewardModel": RewardModel,
    "grpo": Grpo,
    "ppo": Ppo,
    "onlineDpo": OnlineDpo,
    "distill": Distill,
    "eval": Algorithm,
}
_FIELD = "spec.algorithm.name"


def create_algorithm(spec: RLJobSpec, stats: Stats) -> Algorithm:
    name = spec.algorithm.name
    kind = load_attribute(name, _FIELD) if spec.algorithm.is_custom else BUILT_IN[name]
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UserError(f"{_FIELD}: `{name}` is no algorithm. Make it a subclass of rljob_worker.algorithms.Algorithm.")
    if spec.algorithm.trains and kind.updates is Algorithm.updates:
        raise UserError(f"{_FIELD}: `{name}` would train nothing. Give it an `updates` method.")
    if spec.algorithm.args:
        settings = spec.algorithm.model_copy(update={"args": as_on_a_cluster(spec.algorithm.args)})
        spec = spec.model_copy(update={"algorithm": settings})
    with blamed_on_its_author(kind):
        return kind(spec, stats)


def needs_only_share(algorithm: Algorithm) -> bool:
    """The built-in ones do not pass this on to a user's subclass, which has been promised the whole batch."""
    return algorithm.needs_only_share or type(algorithm) in BUILT_IN.values()


@contextmanager
def blamed_on_its_author(kind: type[Algorithm]) -> Iterator[None]:
    """A retry cannot mend a user's algorithm. An error is theirs if it passed their code and then no model call."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals.get("__name__") == Models.__module__:
                break
            if frame.f_globals.get("__name__") == kind.__module__ and kind not in BUILT_IN.values():
                problem = f"{kind.__name__} raised {describe_error(error)}"
                raise UserError(f"{_FIELD}: {problem}. Mend the algorithm.", "UserCodeFailed") from error
        raise
