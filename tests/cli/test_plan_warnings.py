"""`rljob plan` warns of what a job names and its folder or its model does not have."""

import json

from rljob.commands.plan import plan
from tests.support.jobs import write_manifest
from tests.support.runs.specs import GRPO


def planned(folder, capsys, *overrides):
    plan(write_manifest(folder, GRPO), as_json=True, overrides=list(overrides))
    return capsys.readouterr().out


def test_a_stop_token_beyond_the_vocabulary(folder, capsys):
    (folder / "small").mkdir()
    (folder / "small/config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 264}))
    printed = planned(folder, capsys, "models.actor.path=./small", "sampling.stopTokenIds=[263, 264]")
    assert "stopTokenIds: 264 is beyond" in printed
    assert "stopTokenIds: 263" not in printed


def test_a_missing_chat_template(folder, capsys):
    assert "chatTemplate: `own.jinja` does not exist" in planned(folder, capsys, "data.chatTemplate=own.jinja")
    (folder / "own.jinja").write_text("{{ messages }}")
    for template in ("own.jinja", "'{{ messages }}'"):
        assert "does not exist" not in planned(folder, capsys, f"data.chatTemplate={template}")
