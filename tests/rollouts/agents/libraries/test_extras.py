import subprocess
import sys

import pytest

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(["mcp", "websockets", "verifiers"]))
from rljob_api.spec.agent import AgentSpec
from rljob_worker.tools.equipment import Equipment
Equipment(AgentSpec.model_validate({}))
"""


@pytest.mark.parametrize(
    ("extra", "agent"),
    [
        ("mcp", {"tools": [{"type": "mcp", "command": ["true"]}]}),
        ("openenv", {"environments": [{"type": "openenv", "url": "http://127.0.0.1"}]}),
        ("verifiers", {"environments": [{"type": "verifiers", "id": "any"}]}),
    ],
)
def test_a_library_is_needed_only_for_its_type_and_the_error_names_its_extra(extra, agent):
    said = subprocess.run([sys.executable, "-c", PROGRAM.format(agent)], capture_output=True, text=True).stderr
    assert "UserError: spec.agent." in said and f"`rljob[{extra}]`" in said
