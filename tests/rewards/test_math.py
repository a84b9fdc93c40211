import json
from dataclasses import replace
from pathlib import Path

import pytest

from rljob_api.spec.rewards import RewardSpec
from tests.rewards.helpers import ROW, score, values

MATH = RewardSpec(type="math", concurrency=1, timeout_seconds=120.0)
SOLUTIONS = Path(__file__).parents[3] / "shared/data/gsm8k/model_solutions.jsonl"
# A ground truth, right completions, wrong completions.
CASES = [
    ("3 * 6 = 18 eggs\n#### 18", ["18", "#### 18\nThat took 3 steps.", r"So \boxed{18}.", "It is $18.00."], ["6", ""]),
    (
        "18",
        ["#### 1. Add 9 and 9\nThe answer is 18", "A: 18", "18 eggs", "18."],
        ["#### 17\nNot 18", "-18", "180", "3 6"],
    ),
    ("#### 1,000", ["1000", "The total is 1,000 dollars.", r"\boxed{1{,}000}"], ["1", "100"]),
    ("007", ["007", "7", "Agent 007", r"\boxed{007}"], ["70"]),
    (r"\boxed{10,\!000}", ["10000", r"\boxed{10\,000}"], ["100"]),
    ("0", ["0", "It is 0.0"], ["10", "none"]),
    ("-0.5", [r"\boxed{-\frac{1}{2}}", "-1/2"], ["0.5"]),
    ("1e-05", ["0.00001"], ["1"]),
    ("6", ["She pays $4.00 + $2.00 = $6.00", "$4$ and $2$ make $6$", "So $ x = 6 $.", "$$6$$"], ["$6 - $2 = $4"]),
    (r"$2\pi$", [r"It is $2 \pi$."], ["$2$"]),
    ("$1,250.50", ["It costs $1250.50"], ["1250"]),
    (r"So the result is $\boxed{\frac{1}{2}}$, after 3 steps.", ["0.5", r"$\dfrac12$"], ["3"]),
    (r"2\sqrt{3}", [r"\boxed{\sqrt{12}}", r"\sqrt{12}"], ["2", "3"]),
    ("2", [r"Not 1 but \boxed{2}, after 3 tries"], [r"2\sqrt{3}", r"\boxed{1} or \boxed{2}"]),
    ("x^2+2x+1", [r"\boxed{(x+1)^2}"], ["1"]),
    ("B", ["B", r"\boxed{B}"], [r"\boxed{C}"]),
    (["1", "2"], ["1", "2"], ["3"]),
]


def test_ground_truths_in_every_spelling():
    groups = score(MATH, *((replace(ROW, answer=answer), right + wrong) for answer, right, wrong in CASES))
    found = {
        (str(answer), text): reward
        for (answer, right, wrong), rewards in zip(CASES, values(groups, "math"), strict=True)
        for text, reward in zip(right + wrong, rewards, strict=True)
    }
    assert found == {
        (str(answer), text): float(text in right) for answer, right, wrong in CASES for text in right + wrong
    }


def test_an_answer_that_hangs_the_verifier_costs_only_itself(caplog):
    spec = MATH.model_copy(update={"timeout_seconds": 3.0})
    unreadable, missing = replace(ROW, answer="It is\nnot known"), replace(ROW, answer=None)
    groups = score(spec, ["4", r"\boxed{9^{9^{9^{9^9}}}}", "5", "4"], (unreadable, ["4"]), (missing, ["4"]))
    assert values(groups, "math") == [[1, None, 0, 1], [None], [None]]
    assert values(groups, "math/error") == [[0, 1, 0, 0], [1], [0]]
    assert "timed out" in caplog.text
    assert "holds no answer that can be read" in caplog.text


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs GSM8K's model solutions in ../shared/data")
def test_it_agrees_with_the_labels_of_gsm8ks_authors():
    records = [json.loads(line) for line in SOLUTIONS.read_text().splitlines()]
    solutions = [[value for value in record.values() if isinstance(value, dict)] for record in records]
    groups = [
        (replace(ROW, answer=record["ground_truth"]), [solution["solution"] for solution in four])
        for record, four in zip(records, solutions, strict=True)
    ]
    rewards = [reward for group in values(score(MATH, *groups), "math") for reward in group]
    labels = [solution["is_correct"] for four in solutions for solution in four]
    agreed = sum(reward == label for reward, label in zip(rewards, labels, strict=True))
    print(f"agrees with {agreed} of {len(labels)} labels")
    assert agreed / len(labels) >= 0.995
