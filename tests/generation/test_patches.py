"""Real servers that follow the trainer's shelf by patches, and fall back on a whole version when they cannot."""

from contextlib import ExitStack, closing
from functools import partial

import pytest
import torch

from rljob_worker.generation.base import Request, Sampling
from rljob_worker.modeling.loading import named_weights
from rljob_worker.replicas.served import ServedActor
from rljob_worker.rollouts import shelf
from rljob_worker.rollouts.publisher import Publisher
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.difference import DIFFERENCE_FILE
from rljob_worker.weights.pieces import Piece
from rljob_worker.weights.publishing import copy_description
from rljob_worker.weights.shards import mapped_tensors
from rljob_worker.weights.staging import Staging, Version
from tests.support.cluster.waiting import wait_for
from tests.support.same_bytes import assert_same_bytes
from tests.support.servers.running import Fleet, Server, server_spec
from tests.support.tiny import completed, plain_logprobs, plain_model, tiny_model


class Trainer:
    def __init__(self, folder, staging):
        self.model, self.releases = plain_model(folder), []
        self.weights = dict(named_weights(self.model))
        self.shelf = shelf.Shelf(staging, None, 0, self.releases.append)
        actor = ServedActor(lambda: ([Piece.of(*each)] for each in self.weights.items()))
        self.publisher = Publisher(actor, torch.float32, Ranks(), self.shelf, partial(copy_description, folder))
        self._step, self._chance = -1, torch.Generator().manual_seed(0)

    def step(self, share=0.02):
        for weight in self.weights.values():
            noise, draw = (make(weight.shape, generator=self._chance) for make in (torch.randn, torch.rand))
            weight += 0.1 * noise * (draw < share)
        self._step += 1
        self.publisher.publish(Version(0, self._step))
        return self.newest()

    def newest(self):
        self.shelf.offering.result()
        return self.releases[-1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def test_servers_that_are_current_behind_new_wrong_or_fed_a_corrupt_patch(tmp_path, model):
    def assert_served(release, *servers):
        fleet.publish(release)
        wait_for(lambda: all(each.metric("weights_step") == release.version.step for each in servers), "the weights")
        for server in servers:
            assert_same_bytes(dict(mapped_tensors(server.scratch / "served")), trainer.weights)
        (sample,) = fleet.generate([Request((20, 21), 0, Sampling(5))])
        expected = plain_logprobs(trainer.model, completed((20, 21), sample.token_ids))
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    with ExitStack() as stack:
        specs = server_spec(), server_spec(generation={"stagingSize": "1Gi"})
        first, late = (stack.enter_context(closing(Server(spec, tmp_path))) for spec in specs)
        fleet = stack.enter_context(closing(Fleet(names := [first.address], tmp_path)))
        trainer = Trainer(model, fleet.staging)
        assert_served(start := trainer.step(), first)
        assert_served(trainer.step(), first)
        trainer.step()
        assert_served(release := trainer.step(), first)
        assert fleet.staging.bytes_sent == sum(parcel.size for parcel in release.parcels) < 1.2 * start.whole.size

        names.append(late.address)
        assert_served(release, first, late)
        assert first.metric("weight_bytes_total") > 0
        assert [path.name for path in (late.scratch / "weights").iterdir()] == ["0-3.difference"]
        assert [server.metric("whole_versions_total") for server in (first, late)] == [1, 1]
        assert not fleet.warnings

        shard = late.scratch / "served/model-00001.safetensors"
        shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
        assert_served(trainer.step(), first, late)
        assert [server.metric("whole_versions_total") for server in (first, late)] == [1, 2]
        assert "needs a whole version" in fleet.warnings[0]
        assert not fleet.members.damaged_parcels

        release = trainer.step()
        (fleet.staging.folder(release.patches[-1].name) / DIFFERENCE_FILE).write_bytes(b"corrupt")
        fleet.publish(release)
        wait_for(lambda: fleet.members.damaged_parcels, "the trainer to be asked for a whole version")
        assert [server.metric("weights_step") for server in (first, late)] == [4, 4]
        trainer.publisher.start_over()
        assert_served(trainer.newest(), first, late)


def test_the_whole_version_is_renewed_and_the_disk_stays_bounded(tmp_path, model, monkeypatch):
    monkeypatch.setattr(shelf, "MOST_DIFFERENCES", 3)
    trainer = Trainer(model, Staging(tmp_path))
    wholes = []
    for share in (*[0.02] * 6, *[0.5] * 4):
        release = trainer.step(share)
        wholes.append(release.whole.version.step)
        assert {path.name for path in (tmp_path / "weights").iterdir()} == {each.name for each in release.parcels}
        assert sum(each.size for each in release.way_from(None)) <= 2 * release.whole.size
        assert release.way_from(None)[-1].version == release.version
    assert wholes == [0, 0, 0, 0, 4, 4, 4, 7, 7, 9]
    assert release.way_from(Version(0, 8)) == [release.patches[-1]]
    assert release.way_from(Version(0, 1)) == [release.whole]


def test_a_difference_that_is_not_smaller_is_not_offered(tmp_path, model):
    trainer = Trainer(model, Staging(tmp_path))
    trainer.step()
    for weight in trainer.weights.values():
        weight.view(torch.uint8).random_(generator=torch.Generator().manual_seed(0))
    release = trainer.step(share=0)
    assert [parcel.name for parcel in release.way_from(Version(0, 0))] == ["0-1"]
