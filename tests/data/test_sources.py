"""Folders, globs, URLs and the datasets library."""

import functools
import http.server
import threading
from pathlib import Path

import datasets
import fsspec
import pytest
from huggingface_hub import constants

from rljob_api.errors import UserError
from rljob_worker.data.sources import sources_of
from tests.data.helpers import spec_for, understood, write_lines
from tests.support.cluster.processes import free_ports


def prompts(source):
    return [row["prompt"] for row in understood(source)]


def write_prompts(*names):
    for name in names:
        write_lines(name, [{"prompt": name}])


@pytest.fixture
def website(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_folder_and_a_glob_are_read_in_natural_order():
    write_prompts("d/part-10.jsonl", "d/part-2.jsonl", "d/.hidden/x.jsonl")
    Path("d/README.txt").write_text("notes")
    assert prompts("d") == prompts("d/*.jsonl") == ["d/part-2.jsonl", "d/part-10.jsonl"]


def test_held_out_files_in_a_folder_are_not_trained_on():
    write_prompts("train/latest.jsonl", "train/test-0.jsonl", "both/train.jsonl", "both/test/0.jsonl", "both/x.jsonl")
    assert prompts("train") == ["train/latest.jsonl"]
    assert prompts("both") == ["both/train.jsonl"]
    assert prompts({"path": "both", "split": "test"}) == ["both/test/0.jsonl"]
    (held_out,) = sources_of(spec_for("both", data={"eval": [{"path": "both"}]}).data, "eval")
    assert [record for _, record in held_out.records()] == [{"prompt": "both/test/0.jsonl"}]
    with pytest.raises(UserError, match="no file is named for `dev`"):
        prompts({"path": "both", "split": "dev"})


def test_sources_are_joined_and_a_limit_reads_no_further():
    Path("a.jsonl").write_text('{"prompt": "a"}\nbroken\n')
    write_lines("b.jsonl", [{"task": "b"}])
    assert prompts([{"path": "a.jsonl", "limit": 1}, {"path": "b.jsonl", "columns": {"prompt": "task"}}]) == ["a", "b"]


def test_sources_get_names_of_their_own():
    paths = [{"path": "a/test.jsonl"}, {"path": "b/test.csv"}, {"path": "c/*.json"}, {"path": "x", "name": "c"}]
    assert [source.name for source in sources_of(spec_for(paths).data, "train")] == ["test", "test-2", "c-2", "c"]


def test_a_missing_file_suggests_the_nearest():
    write_prompts("train.jsonl")
    with pytest.raises(UserError, match=r"spec.data.train\[0\].path: no data files at trian.jsonl. Did you mean"):
        prompts("trian.jsonl")


def test_a_url_is_read_and_its_query_stays_out_of_messages(website):
    write_prompts("a.jsonl")
    assert prompts(f"{website}/a.jsonl?signature=secret") == ["a.jsonl"]
    with pytest.raises(UserError, match=f"no data files at {website}/b.jsonl. Check"):
        prompts(f"{website}/b.jsonl?signature=secret")


def test_a_folder_and_a_glob_on_a_store(tmp_path):
    bucket = f"memory://{tmp_path.name}"
    for name in ("train-1", "train-2", "test"):
        fsspec.filesystem("memory").pipe(f"{bucket}/{name}.csv", f"prompt\n{name}\n".encode())
    assert prompts(bucket) == prompts(f"{bucket}/train-*.csv") == ["train-1", "train-2"]


def test_a_server_that_is_down_is_worth_a_restart():
    with pytest.raises(ConnectionError, match="cannot download"):
        prompts(f"http://127.0.0.1:{free_ports(1)[0]}/a.jsonl")


def test_a_folder_that_the_datasets_library_saved():
    splits = {name: datasets.Dataset.from_list([{"prompt": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert prompts("saved") == ["train"]
    assert prompts({"path": "saved", "split": "test"}) == ["test"]
    with pytest.raises(UserError, match="Did you mean `test`"):
        prompts({"path": "saved", "split": "tests"})


def test_a_clone_of_a_hub_dataset_is_loaded_as_the_hub_one_is(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    write_prompts("clone/main/train.jsonl", "clone/main/test.jsonl", "clone/other/train.jsonl")
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("main", "other"))
    Path("clone/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert prompts({"path": "clone", "subset": "other"}) == ["clone/other/train.jsonl"]
    assert prompts({"path": "clone", "subset": "main", "split": "test"}) == ["clone/main/test.jsonl"]
    with pytest.raises(UserError, match=r"'main', 'other'"):
        prompts({"path": "clone", "subset": "socratic"})
    with pytest.raises(UserError, match=r"cannot load someone/something as a hub dataset.*Offline"):
        prompts("someone/something")
