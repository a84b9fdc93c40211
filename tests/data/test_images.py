"""Rows with images: how they may be written, what is refused, and the tokens that they become."""

import base64
import io
import random
import struct
import time
import tracemalloc
import zlib
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import datasets
import fsspec
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from rljob_api.errors import UserError
from rljob_worker.core.pictures import open_image
from rljob_worker.core.records import Image
from rljob_worker.data import sight
from rljob_worker.data.loading import load_data
from rljob_worker.data.problems import DataError
from rljob_worker.data.rows import Rows
from rljob_worker.data.sources import sources_of
from rljob_worker.modeling.loading import load_tokenizer
from rljob_worker.modeling.processor import load_processor, pixel_inputs
from tests.data.helpers import assistant, spec_for, system, understood, user, write_lines
from tests.support.tiny import tiny_model
from tests.support.vision import ARCHITECTURES, as_url, picture, plain_inputs, tiny_vision_model

ONE, TWO = picture(), picture(10, 40, seed=1)
PLACE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return lambda name="idefics3": root / name if (root / name).exists() else tiny_vision_model(root / name, name)


def loaded(folder, rows, algorithm="grpo", warnings=None, spec=None, **data):
    spec = spec_for(write_lines("rows.jsonl", rows), algorithm, data, **spec or {})
    return load_data(spec, load_tokenizer(folder), 512, warn=([] if warnings is None else warnings).append).train


def rows_of(source, algorithm="grpo", **data):
    spec = spec_for(source, algorithm, data)
    with closing(Rows(spec, sources_of(spec.data, "train"))) as rows:
        return list(rows.with_whole_images()), rows.fingerprint


def saved(opened, format="PNG", **options):
    opened.save(file := io.BytesIO(), format, **options)
    return Image(file.getvalue())


def test_every_way_of_giving_an_image_means_the_same():
    Path("data/pictures").mkdir(parents=True)
    Path("data/pictures/one.png").write_bytes(ONE.data)
    asked, encoded = [user("Q")], base64.b64encode(ONE.data).decode()
    records = [
        {"prompt": asked, "image": "pictures/one.png"},
        {"prompt": asked, "image": "data/pictures/one.png"},
        {"prompt": asked, "Images": [str(Path("data/pictures/one.png").absolute())]},
        {"prompt": asked, "image": as_url(ONE)},
        {"prompt": asked, "image": encoded},
        {"prompt": asked, "images": [{"bytes": encoded, "path": "gone.png"}]},
        {"prompt": [user("<image>\nQ")], "images": '["pictures/one.png"]'},
        {"prompt": [user([PLACE | {"text": None}, text("Q")])], "images": [as_url(ONE)]},
        {"prompt": [user([PLACE | {"image": "pictures/one.png"}, text("Q")])]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": as_url(ONE)}}, text("Q")])]},
    ]
    sources = [write_lines(f"data/{number}.jsonl", [record]) for number, record in enumerate(records)]
    for number, cell in enumerate([ONE.data, {"bytes": ONE.data, "path": None}, {"path": "pictures/one.png"}]):
        sources.append(f"data/{number}.parquet")
        pyarrow.parquet.write_table(pyarrow.table({"prompt": [asked], "image": [cell]}), sources[-1])
    in_parts = [user([PLACE | {"image": {"bytes": ONE.data}}, text("Q")])]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [in_parts]}), "data/parts.parquet")
    from_pillow = datasets.Dataset.from_dict({"prompt": [asked], "images": [[{"bytes": ONE.data, "path": None}]]})
    from_pillow.cast_column("images", datasets.List(datasets.Image())).save_to_disk("saved")
    store = fsspec.filesystem("memory")
    store.pipe({"/images/data/rows.jsonl": Path(sources[0]).read_bytes(), "/images/data/pictures/one.png": ONE.data})
    found = [rows_of(each) for each in [*sources, "data/parts.parquet", "saved", "memory://images/data/rows.jsonl"]]
    for (row,), fingerprint in found:
        assert (row.prompt, row.images, row.image_places) == (asked, (ONE,), (("prompt", 0, 0),))
        assert fingerprint == found[0][1]
        assert len(str(row.columns)) < 300

    Path("data/pictures/one.png").write_bytes(TWO.data)
    assert rows_of(sources[0])[1] != found[0][1]


def test_a_parquet_image_whose_bytes_happen_to_be_text_is_still_an_image():
    black = saved(PIL.Image.new("RGB", (2, 2)), "BMP", dpi=(1, 1))
    assert black.data.isascii()
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["Q"], "image": [black.data]}), "a.parquet")
    assert rows_of("a.parquet")[0][0].images == (black,)


def test_images_are_not_reported_as_unused_and_another_column_can_be_named(models):
    Path("one").write_bytes(ONE.data)
    warnings = []
    turns = [{"from": "human", "value": "<image>\nWhat is in this one?"}, {"from": "gpt", "value": "A lot of noise."}]
    loaded(models(), [{"conversations": turns, "image": "one"}], "sft", warnings)
    assert warnings == []
    source = {"path": write_lines("a.jsonl", [{"prompt": "Q", "file": "one"}]), "columns": {"images": "file"}}
    assert rows_of(source)[0][0].images == (ONE,)


def test_a_column_that_holds_no_pictures_stays_a_column():
    rows = [{"prompt": "Q", "image": "python:3.12"}, {"prompt": "Q", "image": None}, {"prompt": "Q", "images": []}]
    assert not any(row.images for row in rows_of(write_lines("a.jsonl", rows))[0])
    ignored = understood(write_lines("a.jsonl", [{"prompt": "Q", "image": "gone.png"}]), ignoreImages=True)
    assert ignored == [{"prompt": "Q", "columns": {"image": "gone.png"}}]


def test_a_prompt_template_keeps_the_turns_images():
    record = {"prompt": [user([text("Q"), PLACE])], "image": as_url(ONE), "topic": "T"}
    for template, prompt, offset in (("{topic}: {prompt}!", "T: Q!", 4), ("{topic}", "T", 0)):
        (row,), _ = rows_of(write_lines("a.jsonl", [record]), promptTemplate=template)
        assert (row.prompt, row.image_places) == ([user(prompt)], (("prompt", 0, offset),))


def claiming(width, height):
    """A small PNG whose header says that it has this size."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return Image(ONE.data[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE.data[33:])


BAD = [
    ({"image": "gone.png"}, "`gone.png`, is no file"),
    ({"image": "https://example.invalid/a.png"}, "images are not downloaded"),
    ({"image": "data:image/png;base64,AAAA"}, "is broken, or none of PNG"),
    ({"image": "data:image/png;base64,é"}, "nor valid base64"),
    ({"image": as_url(Image(ONE.data[:-200]))}, "its image is broken"),
    ({"images": [as_url(ONE), as_url(Image(picture(99, 99, format="JPEG").data[:-900]))]}, "image 2 is broken"),
    ({"image": as_url(picture(format="PPM"))}, "none of PNG"),
    ({"image": as_url(claiming(9000, 9000))}, "is 9000 by 9000, over the limit of 64 million pixels"),
    ({"image": as_url(claiming(100_000, 100_000))}, "over the limit of 64 million pixels"),
    ({"image": as_url(picture(1, 300))}, "one side is over 200 times the other"),
    ({"image": "large.png"}, "larger than 20 MiB"),
    ({"images": [as_url(ONE)] * 65}, "has 65 images"),
    ({"images": [as_url(ONE), 5]}, "image 2 is no image"),
    ({"prompt": [user([PLACE, PLACE])], "image": as_url(ONE)}, "places for 2 images, but `image` has 1"),
    ({"prompt": [user([PLACE])]}, "places for 1 images, but it has no `image`"),
    ({"prompt": [user("Q"), assistant([PLACE]), user("Q")], "image": as_url(ONE)}, "in an assistant's turn"),
    ({"prompt": [system("Q")], "image": as_url(ONE)}, "no user's turn for its images"),
]


@pytest.mark.parametrize(("record", "problem"), BAD, ids=[problem for _, problem in BAD])
def test_an_image_that_cannot_be_used_makes_a_bad_row(models, record, problem):
    with Path("large.png").open("wb") as file:
        file.truncate(1 << 33)
    rows, start = [{"prompt": "Q", "image": as_url(ONE)}, {"prompt": "Q"} | record], time.process_time()
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{problem}"):
        rows_of(write_lines("rows.jsonl", rows))
    assert time.process_time() - start < 1
    assert loaded(models(), rows, badRows="drop").counts.items() >= {"rows": 1, "bad": 1, "images": 1}.items()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_tokens_are_the_processors_own(models, architecture):
    folder, chance = models(architecture), random.Random(0)
    sizes = ([(chance.randint(1, 70), chance.randint(1, 70)) for _ in range(chance.randrange(3))] for _ in range(30))
    shown = [tuple(picture(*size) for size in each) for each in sizes]
    rows = [{"prompt": "Q?", "completion": "A.", "images": list(map(as_url, images))} for images in shown]
    for images, asked, answered in zip(shown, loaded(folder, rows), loaded(folder, rows, "sft"), strict=True):
        (prompt,), (whole,) = asked.sequences, answered.sequences
        assert prompt.ids == plain_inputs(folder, images, "Q?")["input_ids"][0].tolist()
        assert whole.ids == plain_inputs(folder, images, "Q?", "A.")["input_ids"][0].tolist()
        assert whole.loss_mask == [False] * len(prompt.ids) + [True] * 3 + [False]
        assert prompt.images == whole.images == images


def test_a_later_turns_image_and_a_pairs_shared_one_are_in_their_places(models):
    folder = models("qwen3_5")
    turns = [user([text("a"), PLACE, text("b")]), assistant("c"), user([PLACE]), assistant("d")]
    (whole,) = loaded(folder, [{"messages": turns, "images": [as_url(ONE), as_url(TWO)]}], "sft")[0].sequences
    processor = load_processor(folder)
    rendered = processor.apply_chat_template(turns)
    theirs = processor(text=rendered, images=[open_image(ONE), open_image(TWO)], add_special_tokens=False)
    assert (whole.ids, whole.images) == (theirs["input_ids"][0], (ONE, TWO))
    trained = [token for token, loss in zip(whole.ids, whole.loss_mask, strict=True) if loss]
    assert processor.decode(trained) == "c</s>d</s>"

    asked = user([PLACE | {"url": as_url(ONE)}, text("Q")])
    pair = loaded(folder, [{"chosen": [asked, assistant("y")], "rejected": [asked, assistant("n")]}], "dpo")[0]
    for sequence, reply in zip(pair.sequences, "yn", strict=True):
        assert (sequence.ids, sequence.images) == (
            plain_inputs(folder, [ONE], "Q", reply).input_ids[0].tolist(),
            (ONE,),
        )


@pytest.mark.parametrize("architecture", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_text_that_spells_a_placeholder_stays_text(models, architecture):
    folder = models(architecture)
    spelled = "a <image> <|image_pad|> <|vision_start|> <start_of_image> <image_soft_token> b"
    rows = [{"prompt": spelled, "completion": spelled, "image": as_url(ONE)}, {"prompt": spelled, "completion": "A"}]
    seeing, blind = (example.sequences[0] for example in loaded(folder, rows, "sft"))
    same = "x" * len(spelled)
    for ours, theirs in (
        (seeing, plain_inputs(folder, [ONE], same, same)),
        (blind, plain_inputs(folder, [], same, "A")),
    ):
        assert [min(token, 8) for token in ours.ids] == theirs.input_ids[0].clamp(max=8).tolist()  # the special ones
    trained = [token for token, loss in zip(seeing.ids, seeing.loss_mask, strict=True) if loss]
    assert load_tokenizer(folder).decode(trained) == f"{spelled}</s>"


@pytest.mark.parametrize(
    "architecture", ["qwen2_5_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("idefics3", "gemma3"))]
)
def test_a_row_is_never_cut_inside_an_image(models, architecture):
    folder, tokenizer = models(architecture), load_tokenizer(models(architecture))
    turns = [user([text("a" * 30), PLACE, text("b" * 5)]), assistant("c" * 20), user([PLACE]), assistant("d" * 9)]
    rows = [{"messages": turns, "images": [as_url(ONE), as_url(TWO)]}, {"prompt": "Q", "completion": "A"}]
    (whole,), kept = loaded(folder, rows, "sft")[0].sequences, set()

    def marks(ids):
        return [token for token in ids if token > 2 and token in tokenizer.added_tokens_decoder]

    for limit in range(10, len(whole.ids), 7):
        dataset = loaded(folder, rows, "sft", maxTokens=limit, overlong="truncate")
        (cut,) = dataset[0].sequences
        kept.add(len(cut.images))
        assert len(cut.ids) <= limit and any(cut.loss_mask)
        assert dataset.counts["dropped"] == (not cut.images)
        assert cut.images == (ONE, TWO)[: len(cut.images)]
        assert marks(cut.ids) == marks(plain_inputs(folder, cut.images, "Q").input_ids[0].tolist())
    assert kept == {0, 1, 2}


def test_a_picture_is_turned_upright_and_put_on_white(models):
    (exif := PIL.Image.Exif())[0x0112] = 6
    sideways, folder = saved(open_image(picture(64, 16)), "JPEG", exif=exif), models("qwen2_5_vl")
    assert pixel_inputs(load_processor(folder), [sideways])["image_grid_thw"].tolist() == [[1, 16, 4]]
    tiled = loaded(models(), [{"prompt": "Q", "image": as_url(sideways)}])[0].sequences[0]
    assert tiled.ids == plain_inputs(models(), [picture(16, 64)], "Q").input_ids[0].tolist()
    assert open_image(saved(PIL.Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    assert open_image(saved(PIL.Image.new("I;16", (2, 2), 0x8000))).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.slow
def test_loading_neither_holds_the_images_nor_processes_each(models):
    folder, count = models("qwen2_5_vl"), 150
    for number in range(count):
        Path(f"{number}.bmp").write_bytes(picture(200 + number, 200, number, "BMP").data)
    loaded(folder, [{"prompt": "Q", "image": "0.bmp"}])
    with patch.object(sight, "processed", wraps=sight.processed) as processed:
        tracemalloc.start()
        dataset = loaded(folder, [{"prompt": "Q", "image": f"{number}.bmp"} for number in range(count)])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert processed.call_count <= 4
    assert peak < sum(len(example.row.images[0].data) for example in dataset) / 4


REFUSED = [
    ("ppo", {"rewards": [{"type": "python", "function": "m:f"}], "sampling": {"maxNewTokens": 8}}, "a critic sees"),
    ("rewardModel", {}, "a reward model sees none"),
    ("grpo", {"agent": {"tools": [{"type": "sandbox"}]}}, "spec.agent: rows.jsonl, line 1 has an image"),
    ("sft", {"allocation": "d2m2"}, "not split by m, p or c. Train on d4"),
    ("sft", {"allocation": "c2"}, "Train on d2"),
    ("sft", {"models": {"actor": {"path": "model", "backend": "deepspeed"}}}, "deepspeed is given none"),
    ("grpo", {"allocation": "hf.d1m2p1+d1m1p1"}, "not split by m. Generate on d2"),
]


@pytest.mark.parametrize(("algorithm", "spec", "problem"), REFUSED, ids=[problem for *_, problem in REFUSED])
def test_a_job_that_cannot_show_them_is_refused(models, algorithm, spec, problem):
    row = {"prompt": "Q", "chosen": "y", "rejected": "n", "image": as_url(ONE)}
    with pytest.raises(UserError, match=problem):
        loaded(models(), [row], algorithm, spec=spec)


@pytest.mark.parametrize("row", [{"prompt": "Q", "image": "gone/00017"}, {"prompt": "<image>\nQ", "image": None}])
def test_a_row_that_seems_to_have_lost_its_image_is_warned_of(models, row):
    warnings = []
    loaded(models(), [row, {"prompt": "Q", "image": as_url(ONE)}], warnings=warnings)
    assert any("line 1: it seems to want an image" in warning for warning in warnings)


def test_more_tags_than_images_and_pixels_of_no_known_range_are_bad_rows(models):
    with pytest.raises(UserError, match="places for 2 images, but `image` has 1"):
        loaded(models(), [{"prompt": "<image><image>Q", "image": as_url(ONE)}])
    with pytest.raises(UserError, match="no known range"):
        loaded(models(), [{"prompt": "Q", "image": as_url(saved(PIL.Image.new("F", (8, 8), 0.5), "TIFF"))}])


def test_a_model_that_sees_none_keeps_the_column_and_freezing_a_tower_that_sees_none_is_warned_of(models, tmp_path):
    rows, unseen = [{"prompt": "Q"}, {"prompt": "Q", "image": "for-the-reward.png"}], []
    assert loaded(tiny_model(tmp_path / "blind"), rows, warnings=unseen).row(1).columns["image"] == rows[1]["image"]
    assert any("line 2: the model sees no images" in warning for warning in unseen)
    frozen, warnings = {"models": {"actor": {"path": "model", "freezeVision": True}}}, []
    loaded(models(), [{"prompt": "Q"}], warnings=warnings, spec=frozen)
    assert warnings == ["spec.models.actor.freezeVision: the data has no images, so it does nothing. Remove it."]
