import shutil
from pathlib import Path

import pytest

from tests.support.jobs import write_rows
from tests.support.tiny import tiny_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(tmp_path, model):
    """A working directory with all that the specs in `specs.py` name."""
    (tmp_path / "tiny").symlink_to(model)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {n}", "completion": "ab" * (n % 4 + 1)} for n in range(7)])
    shutil.copy(Path(__file__).with_name("puppet.py"), tmp_path)
    return tmp_path
