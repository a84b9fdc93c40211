"""A folder's address means that folder, whichever others come and go."""

import shutil

import pytest

from rljob.folders import FolderSource
from rljob_operator.kube.errors import ApiError
from tests.operator.dashboard.servers import write_folder

PLACES = [
    "exp-b/outputs/grpo",
    "exp-a/outputs/grpo",
    "outputs/grpo",
    "outputs+/grpo",
    "work/grpo",
    "grpo",
    "exp-a/grpo",
]


@pytest.mark.parametrize(
    "roots", [["."], ["exp-a/outputs", "exp-b/outputs"], ["exp-a", "exp-b/outputs/grpo", "outputs"]]
)
def test_no_other_folder_takes_an_address_over(tmp_path, roots):
    work, known = tmp_path / "work", {}
    source = FolderSource([work / root for root in roots])
    for place in PLACES:
        write_folder(work / place)
        for job, _ in source.jobs([])[0]:
            address = job["metadata"]["namespace"], job["metadata"]["name"]
            assert known.setdefault(address, job["folder"]) == job["folder"]
    below = [work / place for place in PLACES if any((work / place).is_relative_to(work / root) for root in roots)]
    assert sorted(known.values()) == sorted(map(str, below))
    for address, folder in known.items():
        assert source.job(*address)["folder"] == folder
        shutil.rmtree(folder)
        source.jobs([])
        with pytest.raises(ApiError, match="no output folder"):
            source.job(*address)


def test_the_header_tells_folders_of_one_name_apart(tmp_path):
    source = FolderSource([tmp_path / root for root in ("a/outputs", "b/outputs", "b/runs", "b/runs")])
    assert source.viewer()["place"] == "a/outputs, b/outputs, runs"
