"""Small valid manifests for tests to vary."""

import subprocess
import sys

from rljob_api.overrides import apply_override

GRPO = {
    "apiVersion": "rljob.dev/v1alpha1",
    "kind": "RLJob",
    "metadata": {"name": "job"},
    "spec": {
        "algorithm": {"name": "grpo"},
        "models": {"actor": {"path": "some/model"}},
        "rewards": [{"type": "math"}],
        "data": {"train": [{"path": "some/dataset"}]},
    },
}


def grpo_with(*overrides):
    document = GRPO
    for override in overrides:
        document = apply_override(document, override)
    return document


def rljob(*arguments, **options):
    """Runs the command as a user would."""
    return subprocess.run(
        [sys.executable, "-m", "rljob", *map(str, arguments)], capture_output=True, text=True, **options
    )
