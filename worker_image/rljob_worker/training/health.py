"""Reads a run's metrics for the usual ways in which it goes wrong, and says what is likely to mend them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean, stdev

from rljob_api.spec import RLJobSpec

Line = Mapping[str, float]  # of metrics.jsonl, without its nulls

_FIRST_STEPS = 3  # what the run began with is their mean
_BRIEF, _STEADY, _LONG = 3, 5, 10  # steps in a row
_COLLAPSED_SHARE, _COLLAPSED_ENTROPY = 0.1, 0.1  # of the first steps', and in nats a token
_FRESH_MISMATCH, _STALE_MISMATCH = 0.1, 0.5  # nats a token
_STANDARD_ERRORS = 2


class Health:
    """A function of the lines so far, so a resumed run finds what the unbroken one would. Each warning comes once."""

    def __init__(self, spec: RLJobSpec, is_chat: bool) -> None:
        self._spec, self._algorithm = spec, spec.algorithm
        checks_answers = any(reward.type in ("math", "code") for reward in spec.rewards)
        # A base model that continues a text is cut off by design.
        self._needs_endings = is_chat or checks_answers or spec.algorithm.mask_truncated
        self._first: list[Line] = []
        self._last: deque[Line] = deque(maxlen=_LONG)
        self._rewards: list[float] = []
        self._has_had_spread = False
        self._evaluations: list[tuple[Line, int]] = []  # each with how many of the rewards came before it
        self._checks = [self._idle, self._collapsed, self._cut_off, self._drifted, self._overfitted]

    def warnings(self, line: Line) -> Iterator[str]:
        """Those that this further line raises."""
        if line["step"]:
            self._first += [line][: _FIRST_STEPS - len(self._first)]
            self._last.append(line)
            self._rewards += [line["reward"]] if "reward" in line else []
            self._has_had_spread |= "reward" in line and not self._has_no_spread(line)
        if "eval/reward_stderr" in line:
            self._evaluations.append((line, len(self._rewards)))
        for check in list(self._checks if self._last and not self._spec.rehearsal else ()):
            if warning := check():
                self._checks.remove(check)
                yield warning

    def _idle(self) -> str | None:
        """Once rewards have differed, a few batches without any spread come by chance."""
        count = _LONG if self._has_had_spread else _BRIEF
        if steps := self._in_a_row(count, self._has_no_spread):
            fix = "Check the rewards with `rljob score --samples`. If they are right, use prompts that it solves only "
            fix += "sometimes, or raise samplesPerPrompt or sampling.temperature."
            if self._has_had_spread and self._last[-1].get("reward", -math.inf) > self._at_first("reward"):
                fix = "It has learnt these prompts: stop the job, or add harder ones and set data.retireSolved."
            but = " but the teacher" * (self._algorithm.name == "distill")
            return f"{steps} had nothing to learn from{but}: no prompt's completions differed in their rewards. {fix}"

        def made_no_update(line: Line) -> bool:
            return line.get("updates") == line.get("non_finite_updates") == 0 and not self._has_no_spread(line)

        if steps := self._in_a_row(_BRIEF, made_no_update):
            return f"{steps} had nothing to learn from: all was masked or had no advantage. Check samples.jsonl."
        return None

    def _has_no_spread(self, line: Line) -> bool:
        if self._algorithm.name == "distill":  # its rewards may be there only to be logged
            return line.get("equal_rewards_share") == 1 and any(each.weight for each in self._spec.summed_rewards)
        if self._algorithm.name in ("grpo", "onlineDpo"):
            return line.get("equal_rewards_share") == 1 and "reward" in line
        several = line.get("rows", 0) * self._algorithm.samples_per_prompt > 1  # others may compare across prompts
        return several and line.get("reward_min", 0) == line.get("reward_max")

    def _collapsed(self) -> str | None:
        """The sampled tokens' mean log-probability estimates the entropy, at no cost."""
        first = -self._at_first("completion_logprob")
        least = min(_COLLAPSED_SHARE * first, _COLLAPSED_ENTROPY)
        if steps := self._in_a_row(_LONG, lambda line: -line.get("completion_logprob", -math.inf) < least):
            return (
                f"{steps} show that the entropy has collapsed, from {first:.2g} to "
                f"{abs(self._last[-1]['completion_logprob']):.2g} nats a token, so the model no longer explores. Lower "
                f"the learning rate, or raise algorithm.entropyCoefficient or {self._kl_setting}."
            )
        return None

    def _cut_off(self) -> str | None:
        have_grown = self._at_first("truncated_share") < 1 / 4
        steps = self._in_a_row(_STEADY, lambda line: line.get("truncated_share", 0) > 1 / 2)
        if not steps or not (self._needs_endings or have_grown):
            return None
        limit = "agent.maxTokens and " * bool(self._spec.agent) + "sampling.maxNewTokens"
        fix = "or add a reward against length: they have grown" if have_grown else "or ask for shorter answers"
        return f"{steps} had most completions cut off ({self._last[-1]['truncated_share']:.0%}). Raise {limit}, {fix}."

    def _drifted(self) -> str | None:
        """Older weights are meant to differ somewhat."""

        def is_far(line: Line) -> bool:
            is_stale = line.get("staleness") or line.get("replay/kept_groups")
            return line.get("logprob_mismatch", 0) > (_STALE_MISMATCH if is_stale else _FRESH_MISMATCH)

        if not (steps := self._in_a_row(_BRIEF, is_far)):
            return None
        fix = (
            "Have both compute in the same dtype, quantize neither, and set algorithm.importanceCorrection: always, "
            "or routingReplay for a mixture of experts."
        )
        if self._last[-1].get("staleness") or self._last[-1].get("replay/kept_groups"):
            fix = f"Lower the learning rate or {'replay.keepSteps' if self._spec.replay else 'algorithm.maxStaleness'}."
        gap = self._last[-1]["logprob_mismatch"]
        return f"{steps} show that generator and trainer have drifted apart, by {gap:.2g} nats a token. {fix}"

    def _overfitted(self) -> str | None:
        """Since the best evaluation, each must have moved by more than its noise."""
        if len(self._evaluations) < 2 or self._evaluations[-1][0] is not self._last[-1]:
            return None
        (best, then), (now, _) = max(self._evaluations, key=lambda each: each[0]["eval/reward"]), self._evaluations[-1]
        noise = math.hypot(best["eval/reward_stderr"], now["eval/reward_stderr"])
        since = self._rewards[then:]
        count = min(len(since) // 2, _LONG)
        if best["eval/reward"] - now["eval/reward"] <= _STANDARD_ERRORS * noise or count < 2:
            return None
        early, late = since[:count], since[-count:]
        if fmean(late) - fmean(early) <= _STANDARD_ERRORS * math.hypot(stdev(early), stdev(late)) / math.sqrt(count):
            return None
        return (
            f"Steps {best['step']} to {now['step']} raised the reward from {fmean(early):.3g} to {fmean(late):.3g}, "
            f"while the held-out score fell from {best['eval/reward']:.3g} to {now['eval/reward']:.3g}. The model may "
            f"be exploiting the reward or memorising: read its samples, raise {self._kl_setting} or add data, and set "
            "checkpoint.keepBest."
        )

    @property
    def _kl_setting(self) -> str:
        return "algorithm.beta" if self._algorithm.name == "onlineDpo" else "algorithm.klCoefficient"

    def _at_first(self, name: str) -> float:
        return fmean([line[name] for line in self._first if name in line] or [0])

    def _in_a_row(self, count: int, holds: Callable[[Line], bool]) -> str | None:
        """The last steps in words, if it holds of all of them."""
        lines = list(self._last)[-count:]
        return (
            f"Steps {lines[0]['step']} to {lines[-1]['step']}"
            if len(lines) == count and all(map(holds, lines))
            else None
        )
