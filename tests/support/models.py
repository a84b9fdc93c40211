"""Tiny models that tests share."""

import pytest

from tests.support.tiny import tiny_model


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("actor"), chat=False)


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    """Differs from the actor, so that a KL term or a DPO margin is not 0."""
    return tiny_model(tmp_path_factory.mktemp("other"), chat=False, seed=1)


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("scorer"), head="score", chat=False, seed=2)
