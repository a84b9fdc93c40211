import os
import sys

import pytest
from hypothesis import settings

# Tests fork ranks from this process, which is only safe while it has no thread pools.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.cluster.fixtures", "tests.support.models", "tests.support.runs.fixtures"]


@pytest.fixture(scope="session", autouse=True)
def own_data_cache(tmp_path_factory):
    os.environ["RLJOB_DATA_CACHE"] = str(tmp_path_factory.mktemp("data-cache"))


@pytest.fixture(autouse=True)
def no_silent_fallback(monkeypatch):
    """A fast function that gave way to its plain twin would pass every comparison."""
    if leaves := sys.modules.get("rljob_worker.modeling.leaves"):
        monkeypatch.setattr(leaves, "_warn", pytest.fail)


@pytest.fixture(scope="session")
def needs_sandbox():
    from rljob_api.errors import UserError
    from rljob_worker.runtime.sandbox.support import require_support
    from tests.support.cluster.programs import unavailable

    try:
        require_support()
    except UserError as error:
        unavailable(str(error))
