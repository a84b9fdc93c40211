"""Searching samples, against reading them all."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rljob_operator.dashboard import sample_search
from rljob_operator.dashboard.sample_search import Search
from rljob_worker.output.step_files import json_line

TEXT = st.text('aA"\\\né É<', max_size=4)
LINES = st.lists(st.tuples(st.integers(1, 6), st.sampled_from([1, 12]), TEXT, TEXT), max_size=20)


@given(
    LINES, TEXT, st.sampled_from([None, 1, 12]), st.sampled_from([json_line, lambda line: json.dumps(line).encode()])
)
def test_the_pages_together_hold_each_match_once(rows, text, row, encode):
    lines = [
        {"step": step, "source": "a", "row": number, "prompt": [{"role": "a", "content": prompt}], "completion": said}
        for step, number, prompt, said in sorted(rows)
    ]
    found, first = [], 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sample_search, "PAGE_SAMPLES", 3)
        patch.setattr(sample_search, "PAGE_BYTES", 400)
        while first is not None:
            page = Search(text, "a", row).page(encode(line) for line in lines if line["step"] >= first)
            assert page["next"] is None or page["next"] > first
            found, first = found + page["lines"], page["next"]
    assert found == [
        line
        for line in lines
        if row in (None, line["row"])
        and any(text.lower() in each.lower() for each in (line["prompt"][0]["content"], line["completion"]))
    ]
