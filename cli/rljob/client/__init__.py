"""Jobs in a cluster, from Python. The commands are built on it."""

from rljob.client.client import Client
from rljob.client.job import Job, JobFailed

__all__ = ["Client", "Job", "JobFailed"]
