"""Episodes whose model says what a test wrote for it, so that every kind of turn can be met."""

import asyncio
from array import array
from contextlib import closing
from pathlib import Path

import trl

from rljob_api.spec.agent import AgentSpec
from rljob_api.spec.data import DataSpec
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.records import Row
from rljob_worker.data.encoding import record_format
from rljob_worker.generation.base import Completion, Sampling
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rollouts.episode import Rules, Task
from rljob_worker.rollouts.playing import create_episodes
from tests.support.tiny import tiny_tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
_CONTROL = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def tokenizer_with(template="qwen2_5"):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": _CONTROL})
    tokenizer.add_tokens(_TAGS)
    tokenizer.chat_template = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
    record_format(tokenizer, DataSpec())
    return tokenizer


def hermes(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call><|im_end|>'


class Script:
    """Each episode says `turns` in order. One without an end token was cut off."""

    def __init__(self, turns, tokenizer=None):
        self.turns, self.tokenizer = turns, tokenizer or tokenizer_with()
        self.contexts, self.warnings = [], []
        self.end_tokens = tuple(self.tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>", "<|eot_id|>"]))
        self._said = {}

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    async def generate(self, requests):
        (request,) = requests
        self.contexts.append(context := list(request.prompt))
        number = max((n for said, n in self._said.items() if tuple(context[: len(said)]) == said), default=0)
        text = self.turns(context) if callable(self.turns) else self.turns[number]
        ids = self.ids(text)[: request.sampling.max_new_tokens]
        self._said[*context, *ids] = number + 1
        finish = "stop" if ids[-1] in self.end_tokens else "length"
        return [Completion(array("i", ids), array("f", [-1.0] * len(ids)), array("i", [0] * len(ids)), finish)]

    def play(self, agent, samples=1, rewards=(), prompt="Go.", groups=1, **columns):
        async def run():
            rules, warn = Rules(self.tokenizer, self.end_tokens, 100_000, 0), self.warnings.append
            specs = [RewardSpec.model_validate(each) for each in rewards]
            with closing(RuleRewards(specs, warn=warn)) as scoring:
                episodes = create_episodes(AgentSpec.model_validate(agent), rules, scoring, warn)
                try:
                    await episodes.start()
                    rows = [Row(number, "rows", prompt, answer="7", columns=columns) for number in range(groups)]
                    tasks = [Task(row, 0, array("i"), samples, Sampling(400)) for row in rows]
                    played = await asyncio.gather(*(episodes.run(task, self.generate) for task in tasks))
                    return [sample for group in played for sample in group]
                finally:
                    await episodes.close()

        return asyncio.run(run())


def results(sample):
    return [message["content"] for message in sample.episode.messages if message["role"] == "tool"]
