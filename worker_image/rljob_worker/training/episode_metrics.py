"""What a step's episodes did."""

from collections import defaultdict
from collections.abc import Sequence

from rljob_worker.core.records import ENDINGS, Sample, ToolCall
from rljob_worker.core.stats import Stats


def record_episodes(stats: Stats, samples: Sequence[Sample]) -> None:
    episodes = [sample.episode for sample in samples if sample.episode]
    by_tool: dict[str, list[ToolCall]] = defaultdict(list)
    for call in (call for episode in episodes for call in episode.calls):
        by_tool[call.tool].append(call)
    with stats.scope("agent"):
        stats.mean("turns", [sum("trained" in message for message in episode.messages) for episode in episodes])
        stats.mean("sequences", [len(sample.traces) for sample in samples if sample.episode])
        stats.mean("calls", [len(episode.calls) for episode in episodes])
        stats.mean("errors", [sum(call.failed for call in episode.calls) for episode in episodes])
        stats.mean("seconds", [episode.seconds for episode in episodes])
        for ending in ENDINGS:
            stats.mean(f"ended_by/{ending}", [episode.ending == ending for episode in episodes])
    for tool, calls in by_tool.items():
        with stats.scope(f"tool/{tool}"):
            stats.total("calls", len(calls))
            stats.total("errors", sum(call.failed for call in calls))
            stats.mean("seconds", [call.seconds for call in calls if call.seconds is not None])
