import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob_api.allocation import Layout, parse_allocation
from rljob_api.errors import ManifestError
from rljob_api.plan import make_plan
from rljob_api.validation import parse_job
from tests.support.manifests import grpo_with

REAL_STRINGS = Path(__file__).parents[3] / "shared/data/allocations.tsv"


@pytest.mark.skipif(not REAL_STRINGS.exists(), reason="the public allocation strings are not beside this checkout")
def test_strings_from_other_projects_take_the_devices_that_they_do_there():
    rows = list(csv.DictReader(REAL_STRINGS.open(), delimiter="\t"))
    assert rows
    for row in rows:
        plan = make_plan(parse_job(grpo_with(f"allocation={row['allocation']}")).spec)
        assert (plan.generation_devices, plan.trainer_devices) == (
            int(row["generationDevices"]),
            int(row["trainerDevices"]),
        )


@given(st.permutations("dmp"), st.tuples(*[st.integers(1, 16)] * 3), st.booleans())
def test_dimensions_go_in_any_order_and_ones_may_be_left_out(order, sizes, use_t):
    size = dict(zip("dmp", sizes, strict=True))
    text = "".join(f"{letter}{size[letter]}" for letter in order if size[letter] > 1) or "d1"
    assert parse_allocation(text.replace("m", "t") if use_t else text).layout("actor_train") == Layout(*sizes)


@pytest.mark.parametrize(
    ("text", "written", "devices", "generator"),
    [
        ("d2c1e1", "d2m1p1", 2, "d2m1p1"),
        ("c2", "d1m1p1c2", 2, "d2m1p1"),
        ("e4d8", "d8m1p1e4", 8, "d8m1p1"),
        ("d2c3m2p2e6", "d2m2p2c3e6", 24, "d12m2p1"),
    ],
)
def test_c_takes_devices_and_e_none_and_the_generator_uses_them_as_d(text, written, devices, generator):
    plan = make_plan(parse_job(grpo_with(f"allocation={text}")).spec)
    layout = plan.replicas[0].layout
    assert (str(layout), plan.trainer_devices, str(plan.generation.layout)) == (written, devices, generator)
    assert parse_allocation(written).layout("actor_train") == layout


@pytest.mark.parametrize(
    "text", ["sglang.d4m2p1+d8m1p1", "d8+sglang.d4m2", "sglang:d4t2+fsdp:d8", "fsdp:d8 + sglang:d4t2"]
)
def test_spellings_of_a_decoupled_allocation(text):
    allocation = parse_allocation(text)
    assert (allocation.generation_backend, allocation.servers) == ("sglang", Layout(4, 2))
    assert allocation.layout("ref_inf") == Layout(8)
    assert allocation.training_backend == ("fsdp" if "fsdp" in text else None)


def test_hf_generates_unless_the_other_side_does():
    assert parse_allocation("d1+hf.d2").generation_backend == "hf"
    both = parse_allocation("hf:d1+vllm:d2")
    assert (both.training_backend, both.generation_backend) == ("hf", "vllm")


def test_the_trainers_side_may_be_per_call():
    allocation = parse_allocation("vllm.d1+actor_train:d2m2,*:d4")
    assert (allocation.layout("actor_train"), allocation.layout("ref_inf")) == (Layout(2, 2), Layout(4))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("d2m1p1x", "cannot read `x`"),
        ("d2 m2", "cannot read ` m2`"),
        ("D2", "as in d2m1p1"),
        ("d0", "Write d1 or leave it out"),
        ("d2d2", "data parallelism twice"),
        ("m2t2", "tensor parallelism twice"),
        ("actor_gn:d2,*:d2", "Did you mean `actor_gen`"),
        ("*:d2,critic:d2", "unknown call `critic`"),
        ("actor_gen:,*:d2", "a layout is missing"),
        ("*:d2,actor_gen", "needs a call and a layout"),
        ("actor_gen:d2", "actor_train has no layout"),
        ("*:d2,*:d2", "given twice"),
        ("actor_gen:d4,*:d2", "actor_gen takes 4, * takes 2"),
        ("c2c2", "context parallelism twice"),
        ("e2", "`e2` has 1. Write d1m1p1, or d2m1p1e2."),
        ("d3c2e4", "`d3c2e4` has 6. Write d3m1p1c2e3, or d4m1p1c2e4."),
        ("vllm.d2c2m2+d1", "no context parallelism (`c`). In place of `d2c2m2`, write d4m2p1."),
        ("actor_gen:d2e2,*:d2", "no expert parallelism (`e`). In place of `d2e2`, write d2m1p1."),
        ("actor_train:c2,*:d4", "actor_train takes 2, * takes 4"),
        ("sglang:d2|fsdp:d2", "set generation.backend"),
        ("sglang[rollout]:d2+fsdp[actor]:d2", "brackets"),
        ("vlm.d1+d1", "Did you mean `vllm`"),
        ("vllm.d2", "vllm.d2+d1m1p1"),
        ("d1+d1", "must name a generation backend"),
        ("vllm.d1+sglang.d1", "both sides"),
        ("vllm.d1+d1+d1", "more than one `+`"),
        ("vllm.d1+actor_gen:d1,*:d1", "runs on the generation servers"),
        ("vllm.d1+", "a layout is missing"),
        ("", "a layout is missing"),
        ("d99999999999", "limit of 65536 devices"),
        ("d" + "1" * 9999, "at most 512 characters"),
    ],
)
def test_a_bad_allocation_says_what_would_work(text, advice):
    document = grpo_with(f'allocation="{text}"')
    with pytest.raises(ManifestError, match=r"^spec\.allocation: ") as refusal:
        parse_job(document)
    assert advice in str(refusal.value)


@given(st.text("dmtpce0123+.:,*|[] hfvllactor_gen", max_size=24))
def test_any_text_is_parsed_or_refused(text):
    try:
        assert parse_allocation(text).trainer_devices >= 1
    except ManifestError as refusal:
        assert str(refusal).startswith("spec.allocation: ")
