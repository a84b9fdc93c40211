"""The `rljob` command and the Python client."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rljob.client import Client, Job, JobFailed
    from rljob_api.errors import UserError
    from rljob_api.spec import RLJob

__all__ = ["Client", "Job", "JobFailed", "RLJob", "UserError"]

_HOMES = {"RLJob": "rljob_api.spec", "UserError": "rljob_api.errors"}


def __getattr__(name: str) -> Any:
    """The client is imported when it is first used: the command lives in this package too, and must start at once."""
    if name not in __all__:
        raise AttributeError(f"module 'rljob' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "rljob.client")), name)
