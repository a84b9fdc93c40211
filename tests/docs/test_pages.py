"""What the docs show is accepted as it is written."""

import json
import re
import shlex

import pytest
import typer

from rljob.main import app
from rljob_api.crd.schema import flat_schema
from rljob_api.kubeyaml import load_documents
from rljob_api.plan import make_plan
from rljob_api.spec import RLJobSpec
from rljob_api.validation import parse_job
from tests.docs.pages import PAGES, ROOT, all_blocks, anchors, links
from tests.operator.test_chart import template
from tests.support.manifests import GRPO, rljob

SPEC = flat_schema(RLJobSpec)


def each_block(*languages):
    return pytest.mark.parametrize("block", all_blocks(*languages), ids=lambda block: block.place)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= {link.partition("#")[0] for link in links(PAGES[0])}


@each_block("yaml")
def test_manifests_and_chart_values_are_valid(block, request):
    (document,) = load_documents(block.text)
    if document.get("kind") == "RLJob":
        make_plan(parse_job(document).spec)
    elif "kind" in document:
        api_server = request.getfixturevalue("api_server")
        assert "dry run" in api_server.kubectl("create", "--dry-run=server", "-f-", input=block.text).stdout
    elif (spec := document.get("spec", document)).keys() <= SPEC["properties"].keys():
        make_plan(parse_job(GRPO | {"spec": GRPO["spec"] | spec}).spec)
    elif block.section != "GitOps":  # other programs' settings
        template(document)


@each_block("python", "json")
def test_code_and_json_parse(block):
    if block.language == "python":
        compile(block.text, block.place, "exec")
    else:
        assert all(json.loads(line) for line in block.text.splitlines())


@each_block("sh")
def test_commands_have_the_flags_and_targets_that_are_shown(block):
    commands, makefile = typer.main.get_command(app).commands, (ROOT / "Makefile").read_text()
    for line in block.text.splitlines():
        match shlex.split(line, comments=True):
            case ["rljob", name, *words]:
                flags = {flag for parameter in commands[name].params for flag in parameter.opts}
                assert {word.partition("=")[0] for word in words if word.startswith("-")} <= flags
            case ["make", target, *_]:
                assert f"\n{target}:" in makefile


@each_block("console")
def test_a_shown_output_is_the_real_one(block, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))  # so it has no model's size to estimate memory from
    command, *shown = block.text.splitlines()
    printed = rljob(*shlex.split(command)[2:], cwd=ROOT, check=True).stdout
    if shown[0] == "...":
        assert shown[1:] == printed.splitlines()[1 - len(shown) :]
    else:
        assert [line for line in shown if not line.startswith(("Memory", "Disk"))] == printed.splitlines()[:-1]


def test_the_fields_that_other_systems_are_mapped_to_exist():
    rows = [line for line in (ROOT / "docs/migrating.md").read_text().splitlines() if line.startswith("| `")]
    assert rows
    for path in (path for row in rows for path in re.findall("`(.+?)`", row.split("|")[1])):
        node = SPEC
        for name in path.split("."):
            node = node["properties"][name]
