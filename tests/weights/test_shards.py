import pytest
import torch
from pydantic import ValidationError

from rljob_worker.modeling.loading import named_weights
from rljob_worker.weights.inventory import BrokenWeights, Inventory
from rljob_worker.weights.publishing import spool
from rljob_worker.weights.shards import read_shards, write_shards
from tests.support.tiny import plain_model, tiny_model


@pytest.mark.parametrize("tied", [True, False])
def test_a_spooled_model_loads_alone_and_leaves_other_files_behind(tmp_path, tied):
    source, folder = tiny_model(tmp_path / "source", tied=tied), tmp_path / "version"
    (source / "notes.json").write_text("{}")
    model = plain_model(tiny_model(tmp_path / "trained", tied=tied, seed=1))
    folder.mkdir()
    inventory = spool(named_weights(model), source, folder, torch.float32)

    loaded = plain_model(folder)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert {"config.json", "tokenizer.json", "chat_template.jinja"} <= inventory.files.keys()
    assert not {"notes.json", "model.safetensors"} & inventory.files.keys()


def test_a_stream_may_reuse_its_memory_and_only_floats_change_type(tmp_path):
    def stream():
        buffer = torch.empty(4, 4)
        for number in range(5):
            yield f"weight{number}", buffer.fill_(number).T
        yield "count", torch.tensor([2**40])

    write_shards(stream(), tmp_path, torch.bfloat16, shard_bytes=64)
    expected = {f"weight{n}": torch.full((4, 4), n, dtype=torch.bfloat16) for n in range(5)}
    torch.testing.assert_close(dict(read_shards(tmp_path)), expected | {"count": torch.tensor([2**40])})
    assert len(list(tmp_path.glob("*.safetensors"))) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\1"),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.unlink(),
        lambda path: path.with_name("manifest.json").unlink(),
    ],
    ids=["changed", "cut short", "missing", "no inventory"],
)
def test_damage_to_the_last_shard_shows_before_the_first_tensor(tmp_path, damage):
    write_shards([("a", torch.zeros(4)), ("b", torch.zeros(4))], tmp_path, shard_bytes=16)
    damage(tmp_path / "model-00002.safetensors")
    with pytest.raises(BrokenWeights):
        read_shards(tmp_path)


@pytest.mark.parametrize("name", ["../up", "/root", "a/b", "..", ""])
def test_a_manifest_names_only_files_of_its_own_folder(name):
    with pytest.raises(ValidationError):
        Inventory.model_validate({"files": {name: {"size": 1, "xxh3_128": "0"}}})
