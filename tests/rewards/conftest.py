import pytest

from rljob_worker.runtime import pinned_code
from tests.data.conftest import in_empty_folder

__all__ = ["in_empty_folder"]


@pytest.fixture(autouse=True)
def new_attempt(monkeypatch):
    monkeypatch.setattr(pinned_code, "_sources", {})
