"""Fixtures: an operator whose jobs really train, and the accounts of those who look on."""

import pytest
import transformers

from tests.operator.harness import RESTRICTED, running_operator
from tests.operator.pods import RUN_ME, ProcessPods
from tests.operator.team import Team
from tests.support.jobs import write_rows
from tests.support.tiny import VOCABULARY, tiny_model

MARKUP = [f'<img src=x onerror="window.ran={number}"><b id=planted>bold</b>' for number in range(24)]
REWARDS = """
import time

def markup(completions, **columns):
    time.sleep(0.05)
    return [completion.count("<img") / 4 for completion in completions]

def length(completions, **columns):
    return [len(completion) / 1000 for completion in completions]
"""


@pytest.fixture(scope="package")
def team(api_server):
    return Team(api_server, api_server.new_namespace(RESTRICTED))


@pytest.fixture(scope="package")
def other_team(api_server):
    return Team(api_server, api_server.new_namespace(RESTRICTED))


@pytest.fixture(scope="package")
def operator(api_server, team, other_team, tmp_path_factory):
    values = {"namespaces": [team.namespace, other_team.namespace], "worker": {"accelerator": "cpu"}}
    with running_operator(api_server, tmp_path_factory.mktemp("operator"), values) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="package")
def accounts(api_server, operator, team):
    """Service accounts that hold the chart's viewer and editor roles, in the team's namespace only."""
    objects = [{"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "nobody"}}]
    for name in ("viewer", "editor"):
        role = {
            "apiGroup": "rbac.authorization.k8s.io",
            "kind": "ClusterRole",
            "name": f"{operator.release.name}-{name}",
        }
        subject = {"kind": "ServiceAccount", "name": name, "namespace": team.namespace}
        binding = {"kind": "RoleBinding", "metadata": {"name": name}, "roleRef": role, "subjects": [subject]}
        objects += [
            objects[0] | {"metadata": {"name": name}},
            {"apiVersion": "rbac.authorization.k8s.io/v1", **binding},
        ]
    api_server.apply(*objects, namespace=team.namespace)
    return {name: api_server.token_for(team.namespace, name) for name in ("viewer", "editor", "nobody")}


@pytest.fixture(scope="package")
def pods(operator, team, tmp_path_factory):
    pods = ProcessPods(team, tmp_path_factory.mktemp("pods"))
    yield pods
    pods.close()


@pytest.fixture(scope="package")
def project(tmp_path_factory):
    """A researcher's folder, and a job of its files. The model has HTML for tokens, and is rewarded for using them."""
    folder = tmp_path_factory.mktemp("project")
    model = tiny_model(tmp_path_factory.mktemp("model"), chat=False, vocab_size=VOCABULARY + len(MARKUP))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(MARKUP)
    tokenizer.save_pretrained(model)
    (folder / "data").mkdir()
    write_rows(folder / "data" / "rows.jsonl", [{"prompt": f"<i>prompt {number}</i>"} for number in range(8)])
    (folder / "my_rewards.py").write_text(REWARDS)
    spec = {
        "algorithm": {"name": "grpo", "samplesPerPrompt": 4},
        "models": {"actor": {"path": str(model), "optimizer": {"learningRate": 1e-3}}},
        "rewards": [{"type": "python", "function": f"my_rewards:{name}"} for name in ("markup", "length")],
        "data": {"train": [{"path": "data/rows.jsonl"}]},
        "sampling": {"maxNewTokens": 4},
        "batchSize": 4,
        "steps": 6,
    }
    metadata = {"name": "markup", "labels": RUN_ME}
    write_rows(
        folder / "job.yaml", [{"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": metadata, "spec": spec}]
    )
    return folder
