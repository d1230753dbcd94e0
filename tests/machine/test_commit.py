"""Windows limits what all programs together may allocate, VRAM included."""

import pytest

from strata.kernels import system
from strata.kernels.sizes import GIB
from support.devices import plan


@pytest.mark.parametrize("device, left_gib, warns", [("cpu", 0, True), ("cpu", 0.1, False), ("emulator", 0.1, True)])
def test_a_start_that_needs_more_than_is_left_names_the_page_file(models, monkeypatch, caplog, device, left_gib, warns):
    monkeypatch.setattr(system, "available_commit_bytes", lambda: left_gib * GIB)
    plan(models["granitemoe"], device, conversation_cache_mib=16, max_context=256)
    assert ("enlarge the page file" in caplog.text) == warns
