"""A model starts with as little VRAM as its parts need, whatever would only make it faster."""

import attrs
import pytest

from strata import SetupError
from strata.kernels.sizes import GIB
from strata.planning.blueprint import make_blueprint
from strata.planning.card import Hardware
from strata.planning.memory import VRAM_KINDS, bytes_of
from strata.settings.fields import Settings
from support.devices import CARDS


def test_a_model_that_fits_only_without_prefetching_starts_without_it(models):
    hardware = Hardware((attrs.evolve(CARDS[90], free_bytes=78 * GIB),), "an H100")

    def plan(**settings):
        settings = Settings(max_context=256, spec=0, prefill="0", **settings)
        return make_blueprint(models["qwen4exp"], settings, hardware)

    assert plan(expert_cache=8).program.limits.prefetch_blocks > 0
    roomy = plan()
    least_bytes = roomy.plan.driver_bytes + bytes_of(roomy.program, *VRAM_KINDS) + roomy.program.sequences_bytes
    assert plan(vram=(least_bytes + 4096) / GIB).program.limits.prefetch_blocks == 0
    with pytest.raises(SetupError, match="Raise --vram"):
        plan(vram=(least_bytes - 4096) / GIB)
