"""The mock hub, for the tests that fetch."""

import time

import pytest

from support.mock_hub import hub_in_place


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each sleep between tries, none of which takes any time."""
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


@pytest.fixture
def hub(tmp_path, waits):
    with hub_in_place(tmp_path) as hub:
        yield hub
