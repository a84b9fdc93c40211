"""A real verifiers environment that plays the user."""

import verifiers.v1 as vf

__all__ = ["QuizEnv", "QuizTaskset"]


class QuizConfig(vf.TasksetConfig):
    topic: str = "cats"


class QuizTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def agreed(self, trace) -> float:
        if trace.last_reply == "Crash.":
            raise LookupError("no marks")
        return sum(message.content == "Yes." for message in trace.assistant_messages)


class QuizEnv(vf.SingleAgentEnv):
    async def setup(self, agents):
        agents.agent.trainable = self.config.taskset.topic != "judging"

    async def run(self, task, agents):
        async with agents.agent.interaction(task) as talk:
            await talk.turn(f"{task.data.name}?")
            await talk.turn("Sure?")


class QuizTaskset(vf.Taskset[QuizTask, QuizConfig]):
    def load(self):
        return [QuizTask(vf.TaskData(name=f"{self.config.topic} {number}"), self.config.task) for number in range(3)]


async def in_the_runtime(trace, runtime):
    return float((await runtime.run(["echo", "5"], {})).stdout)
