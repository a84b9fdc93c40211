"""A real verifiers taskset, with a tool server and a reward that reads what the tool did."""

import itertools

import verifiers.v1 as vf

__all__ = ["WalkTaskset"]


class Walked(vf.State):
    total: int = 0


class WalkTools(vf.Toolset[vf.ToolsetConfig, Walked]):
    TOOL_PREFIX = None

    @vf.tool
    def step(self, n: int) -> str:
        """Takes a step."""
        self.state.total += n
        return f"At {self.state.total}."


class WalkTask(vf.Task[vf.TaskData, Walked]):
    @classmethod
    def toolsets(cls, config):
        return [WalkTools(vf.ToolsetConfig())]

    @vf.reward(weight=0.5)
    async def distance(self, trace) -> float:
        return trace.state.total


class WalkTaskset(vf.Taskset[WalkTask]):
    INFINITE = True

    def load(self):
        return (WalkTask(vf.TaskData(prompt=f"Walk {number}."), self.config.task) for number in itertools.count())


if __name__ == "__main__":
    WalkTools.run()
