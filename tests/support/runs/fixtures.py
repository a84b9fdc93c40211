import shutil
from pathlib import Path

import pytest

from rljob.local.command import run_manifest
from rljob_api.manifest import load_manifest
from tests.support.jobs import ForkedWorker, write_manifest, write_rows
from tests.support.tiny import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(tmp_path, model):
    """A working directory with all that the specs in `specs.py` name."""
    (tmp_path / "tiny").symlink_to(model)
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {n}", "completion": "ab" * (n % 4 + 1)} for n in range(7)])
    shutil.copy(Path(__file__).with_name("puppet.py"), tmp_path)
    return tmp_path


@pytest.fixture
def run(folder, monkeypatch, capsys):
    """The command, but for its workers' imports. It gives what was printed."""
    monkeypatch.chdir(folder)

    def run(*documents, output=None, overrides=()):
        run_manifest(load_manifest(write_manifest(folder, *documents), overrides), output, starter=ForkedWorker)
        return capsys.readouterr().out

    return run
