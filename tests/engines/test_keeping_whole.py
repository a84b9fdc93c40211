"""With room to spare, FSDP talks once in an update and not once in each micro-batch."""

from collections import Counter

import pytest
from torch.profiler import profile

from tests.engines.cases import Case, assert_close, step_groups, train, weights_of
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_model


def collectives_and_weights(ranks, case, folder):
    results = []
    for keeps_whole in (False, True):
        engine = case.engine(ranks, folder, max_tokens=1, keeps_whole=keeps_whole)
        *earlier, last = step_groups()
        for groups in earlier:
            train(engine, groups)
        with profile() as profiler:
            train(engine, last)
        calls = Counter(event.name for event in profiler.events())
        results.append((calls["c10d::_allgather_base_"], calls["c10d::_reduce_scatter_base_"], weights_of(engine)))
    return results


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 2}, "activationCheckpointing": True}], ids=str)
def test_each_layer_is_gathered_and_reduced_once(tmp_path, settings):
    case = Case("fsdp", "d2", settings=settings)
    (*often, expected), (*once, actual) = run_ranks(2, collectives_and_weights, case, tiny_model(tmp_path))[0]
    trained_units = 2 if settings else 3  # two layers, and the embeddings with the head
    assert once == [3, trained_units]
    assert often[0] >= 3 * 3 and often[1] >= 3 * trained_units
    for name, weight in expected.items():
        assert_close(actual[name], weight, 1e-5, name)
