"""`spec.algorithm`: which algorithm runs, its settings, and the model calls that it makes."""

import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_camel

from rljob_api.allocation import Call
from rljob_api.errors import suggest
from rljob_api.spec.base import IMPORT_PATH_PATTERN, FieldError, Section

# What one data row must hold.
RowKind = Literal["prompt", "completion", "pair"]

_ONLINE = {
    "samples_per_prompt",
    "kl_estimator",
    "max_staleness",
    "mini_batches",
    "update_epochs",
    "entropy_coefficient",
    "routing_replay",
}
_POLICY_GRADIENT = _ONLINE | {
    "kl_coefficient",
    "kl_placement",
    "policy_loss",
    "clip_low",
    "clip_high",
    "loss_averaging",
    "importance_correction",
    "importance_weight_cap",
}
GROUP_SETTINGS = {"advantage_scale", "baseline", "resample_rounds"}  # they compare a group's rewards
_CISPO_CLIP_HIGH = 4.0
# A setting that an algorithm would ignore is refused.
SETTINGS: dict[str, set[str]] = {
    "sft": {"loss_normalization"},
    "dpo": {"beta"},
    "rewardModel": set(),
    "grpo": _POLICY_GRADIENT | GROUP_SETTINGS | {"ratio_level", "mask_truncated"},
    "distill": _POLICY_GRADIENT | GROUP_SETTINGS | {"mask_truncated", "teacher_weight"},
    "ppo": _POLICY_GRADIENT | {"gamma", "gae_lambda", "value_clip", "normalize_rewards", "normalize_advantages"},
    "onlineDpo": _ONLINE | {"beta"},
    "eval": {"samples_per_prompt"},
}
_CALLS: dict[str, tuple[Call, ...]] = {
    "sft": ("actor_train",),
    "dpo": ("ref_inf", "actor_train"),
    "rewardModel": ("actor_train",),
    "grpo": ("actor_gen", "actor_inf", "actor_train"),
    "distill": ("actor_gen", "actor_inf", "teacher_inf", "actor_train"),
    "ppo": ("actor_gen", "actor_inf", "critic_inf", "critic_train", "actor_train"),
    "onlineDpo": ("actor_gen", "ref_inf", "actor_train"),
    "eval": ("actor_gen",),
}


class AlgorithmSpec(Section):
    name: str = Field(
        max_length=512,
        description="sft, dpo, rewardModel, grpo, ppo, onlineDpo, distill, eval, or your own as `module:attribute`.",
    )

    samples_per_prompt: int = Field(
        8, ge=1, le=4096, description="Completions sampled for each data row. For eval it is 1 unless set."
    )
    kl_coefficient: float = Field(
        0.0, ge=0, description="Weight of the KL divergence from the reference model. 0 loads no reference."
    )
    kl_placement: Literal["loss", "reward"] | None = Field(
        None, description="Where the KL term goes. Left out: reward for ppo, else loss."
    )
    kl_estimator: Literal["k1", "k2", "k3"] | None = Field(
        None, description="How KL is estimated from sampled tokens. Left out: k3 in the loss, k1 in the reward."
    )
    max_staleness: int = Field(
        0, ge=0, le=64, description="How many steps generation may run ahead of training. 0 is synchronous."
    )
    importance_correction: Literal["stale", "always"] = Field(
        "stale",
        description="Which tokens are weighted by the trainer's probability over the generator's: those from older "
        "weights, or all, which also corrects the generator's rounding.",
    )
    importance_weight_cap: float = Field(5.0, ge=1, description="Upper limit of that weight.")
    routing_replay: bool = Field(
        False, description="For a mixture of experts: train each token on the experts that the generator chose."
    )
    mini_batches: int = Field(1, ge=1, description="Optimizer updates that each pass over a step's batch makes.")
    update_epochs: int = Field(1, ge=1, description="Passes over each step's batch.")
    entropy_coefficient: float = Field(0.0, ge=0, description="Weight of the entropy bonus.")
    policy_loss: Literal["clip", "cispo"] = Field(
        "clip", description="A token whose ratio is clipped has no gradient, or with cispo only a bounded one."
    )
    clip_low: float = Field(
        0.2, gt=0, le=1, description="The probability ratio is clipped at 1 minus this. With cispo, only if it is set."
    )
    clip_high: float | None = Field(
        None, gt=0, description="The probability ratio is clipped at 1 plus this. Left out: clipLow, or 4 with cispo."
    )
    loss_averaging: Literal["token", "sequence", "constant"] = Field(
        "token",
        description="Average over all tokens, within each sequence first, or over sequences times maxNewTokens.",
    )

    advantage_scale: Literal["group", "batch", "none"] = Field(
        "group", description="grpo, distill: whose standard deviation divides the advantages."
    )
    baseline: Literal["mean", "leaveOneOut"] = Field(
        "mean", description="grpo, distill: subtract the group's mean reward, or the mean of its other samples."
    )
    ratio_level: Literal["token", "sequence"] = Field(
        "token", description="grpo: one probability ratio for each token, or one for each sequence."
    )
    mask_truncated: bool = Field(False, description="grpo, distill: completions cut off at maxNewTokens get no loss.")
    resample_rounds: int = Field(
        0,
        ge=0,
        le=64,
        description="grpo, distill: how often a step may draw further rows for groups with all-equal rewards.",
    )

    teacher_weight: float = Field(
        1.0, gt=0, description="distill: weight of the teacher's advantage, which is added to the rewards'."
    )

    gamma: float = Field(1.0, ge=0, le=1, description="ppo: the discount for each token.")
    gae_lambda: float = Field(0.95, ge=0, le=1, description="ppo: lambda of generalised advantage estimation.")
    value_clip: float = Field(0.2, gt=0, description="ppo: how far a value may move in a step before it is clipped.")
    normalize_rewards: bool = Field(False, description="ppo: scale each step's rewards to mean 0 and variance 1.")
    normalize_advantages: bool = Field(True, description="ppo: scale each step's advantages to mean 0 and variance 1.")

    beta: float = Field(0.1, gt=0, description="dpo, onlineDpo: how strongly the policy is tied to the reference.")
    loss_normalization: Literal["global", "perRank"] = Field(
        "global", description="sft: average over the whole batch's tokens, or within each data-parallel rank first."
    )

    calls: list[Call] | None = Field(None, max_length=8, description="Your own algorithm: the model calls it makes.")
    rows: RowKind | None = Field(
        None,
        description="Your own algorithm: what a data row holds. Left out: prompt if it generates, else completion.",
    )
    args: dict[str, Any] | None = Field(None, description="Your own algorithm: its settings.")

    @property
    def is_custom(self) -> bool:
        return self.name not in SETTINGS

    @property
    def model_calls(self) -> tuple[Call, ...]:
        """The calls that the algorithm makes, apart from those of `model` rewards."""
        calls = tuple(self.calls or ()) if self.is_custom else _CALLS[self.name]
        return (*calls, "ref_inf") if self.kl_coefficient > 0 and "ref_inf" not in calls else calls

    @property
    def generates(self) -> bool:
        return "actor_gen" in self.model_calls

    @property
    def trains(self) -> bool:
        return "actor_train" in self.model_calls

    @property
    def kl_in(self) -> Literal["loss", "reward"] | None:
        """Where the KL term goes, if there is one."""
        if not self.kl_coefficient:
            return None
        return self.kl_placement or ("reward" if self.name == "ppo" else "loss")

    @property
    def ratio_range(self) -> tuple[float, float]:
        if self.policy_loss == "clip":
            return 1 - self.clip_low, 1 + (self.clip_high or self.clip_low)
        return 1 - self.clip_low if "clip_low" in self.model_fields_set else 0, 1 + (self.clip_high or _CISPO_CLIP_HIGH)

    @property
    def evaluation_samples(self) -> int:
        """Completions for each evaluation row, unless spec.evaluation says."""
        return self.samples_per_prompt if not self.trains and "samples_per_prompt" in self.model_fields_set else 1

    @property
    def row_kind(self) -> RowKind:
        if self.name in ("dpo", "rewardModel"):
            return "pair"
        return self.rows or ("prompt" if self.generates else "completion")

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.is_custom:
            if not re.match(IMPORT_PATH_PATTERN, self.name):
                raise FieldError("name", f"unknown algorithm `{self.name}`. {suggest(self.name, SETTINGS)}")
            if "actor_train" not in (self.calls or ()):
                raise FieldError("calls", "list the calls of your algorithm, such as [actor_gen, actor_train].")
            if self.rows in ("completion", "pair") if self.generates else self.rows == "prompt":
                raise FieldError("rows", "it is prompt exactly when calls has actor_gen. Change one of them.")
            return self
        for field in sorted(self.model_fields_set - SETTINGS[self.name] - {"name"}):
            users = [name for name, settings in SETTINGS.items() if field in settings] or ["your own algorithms"]
            raise FieldError(
                to_camel(field), f"{self.name} has no such setting; remove it. It is for {', '.join(users)}."
            )
        if self.name == "onlineDpo" and self.samples_per_prompt < 2:
            raise FieldError("samplesPerPrompt", "onlineDpo pairs the best sample with the worst. Set it to 2 or more.")
        return self
