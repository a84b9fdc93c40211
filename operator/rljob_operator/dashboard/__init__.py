"""The dashboard's pages and their server. `for_this_machine` is all that the command line may use."""

from rljob_operator.dashboard.server import for_this_machine

__all__ = ["for_this_machine"]
