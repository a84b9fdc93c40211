"""An agent's own code: tools, environments and programs, each episode's in a process of its own. No torch here."""

from rljob_worker.tools.episode import EndEpisode, current_episode

__all__ = ["EndEpisode", "current_episode"]
