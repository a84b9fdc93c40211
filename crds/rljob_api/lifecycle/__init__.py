"""A job's life cycle, as one pure function that the operator and the local runner share."""

from rljob_api.lifecycle.decision import Decision, decide, refuse
from rljob_api.lifecycle.workers import Cause, Obstacle, Worker, WorkerId

__all__ = ["Cause", "Decision", "Obstacle", "Worker", "WorkerId", "decide", "refuse"]
