"""Each part imports only what its own extra installs. deptry takes all extras for one."""

import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


@pytest.mark.parametrize(
    ("modules", "extra"),
    [
        ("rljob.main, rljob.client, rljob.job_view, rljob_operator.dashboard.server", []),
        ("rljob_operator.__main__, rljob_operator.dashboard.__main__", EXTRAS["operator"]),
    ],
    ids=["cluster commands", "operator"],
)
def test_the_control_side_imports_without_the_other_extras(modules, extra):
    absent = names(EXTRAS["worker"] + EXTRAS["operator"]) - names(PROJECT["dependencies"] + extra)
    absent.discard("yarl")  # aiohttp brings it
    hidden = [module for module, packages in packages_distributions().items() if names(packages) & absent]
    assert "numpy" in hidden
    program = f"import sys; sys.modules.update(dict.fromkeys({hidden})); import {modules}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
