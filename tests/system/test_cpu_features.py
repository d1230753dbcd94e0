"""The engine must take the best build of the CPU library. With a worse one it is only slow, and all else passes."""

from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from strata.kernels.devices.pool import instruction_sets
from support.processes import linux_only


def test_the_best_library_that_numpy_says_this_cpu_can_run_is_chosen():
    expected = {"portable"}
    if __cpu_features__["AVX2"]:
        expected = {"avx512"} if __cpu_features__["AVX512_ICL"] else {"avx2", "avx_vnni"}
    assert instruction_sets()[0] in expected


@linux_only("it reads /proc")
def test_avx_vnni_is_used_if_linux_reports_it():
    assert ("avx_vnni" in instruction_sets()) == ("avx_vnni" in Path("/proc/cpuinfo").read_text().split())
