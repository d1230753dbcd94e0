"""ROCm's real compiler makes code that fits AMD's cards, and HIP's real header agrees with the declarations here."""

import ctypes
import subprocess
from typing import NamedTuple

import pytest

from strata.kernels.devices import hip_api
from strata.kernels.launch.base import WARP_SIZE
from strata.kernels.sizes import ceil_div
from strata.planning.graphs import CAPACITIES
from support import real_shapes, rocm
from support.devices import RADEONS

pytestmark = pytest.mark.slow
each_radeon = pytest.mark.parametrize("card", RADEONS.values(), ids=RADEONS)
each_program = pytest.mark.parametrize("program", [real_shapes.flash_next, real_shapes.deepseek])

MOST_REGISTERS = 256  # of a thread
SIMDS = 4  # A block's waves are spread over this many.
SIMD_REGISTERS = 1536  # for each lane, on these two cards
MOST_PREFILL_SCRATCH_BYTES = 1024  # of a thread. RDNA3 holds each operand of WMMA twice, so a few kernels spill there.


class Needs(NamedTuple):
    """A kernel's figures, by their keys in the code object's metadata."""

    wavefront_size: int
    vgpr_count: int
    group_segment_fixed_size: int  # static shared memory
    private_segment_fixed_size: int  # scratch


def needs_of(code):
    """The metadata is MessagePack. There a number follows its key as one byte below 128, or as a type and 1 to 4."""
    widths = {0xCC: 1, 0xCD: 2, 0xCE: 4}

    def number_of(key):
        _, value = code.split(f".{key}".encode())
        return value[0] if value[0] < 0x80 else int.from_bytes(value[1 : 1 + widths[value[0]]], "big")

    return Needs(*map(number_of, Needs._fields))


def misfits(launches, card, most_scratch_bytes):
    """Compiles the launches' kernels, and returns what those need that do not fit."""
    code = rocm.compile_for_real({launch.kernel for launch in launches}, card.target)

    def fits(launch, needs):
        waves_per_simd = ceil_div(launch.threads, WARP_SIZE * SIMDS)
        return (
            needs.wavefront_size == WARP_SIZE
            and 0 < needs.vgpr_count <= min(MOST_REGISTERS, SIMD_REGISTERS // waves_per_simd)
            and needs.group_segment_fixed_size + launch.shared_bytes <= card.shared_bytes
            and needs.private_segment_fixed_size <= most_scratch_bytes
        )

    needs = {launch: needs_of(code[launch.kernel]) for launch in launches}
    return [(launch.kernel, needs[launch]) for launch in needs if not fits(launch, needs[launch])]


def one_of_each_kind(launches):
    """Leaves out the variants of a kernel that differ only in their shapes and weight types."""

    def kind_of_launch(launch):
        constants = dict(launch.kernel.constants)
        return launch.kernel.name, constants.get("IN_INT8"), constants.get("GATED")

    return list({kind_of_launch(launch): launch for launch in launches}.values())


@each_radeon
@each_program
def test_decode_kernels_fit_and_do_not_spill(card, program, is_exhaustive):
    """The largest window on RDNA3 needs the most registers, so all of its variants are always compiled."""
    capacities = CAPACITIES if is_exhaustive else CAPACITIES[-1:]
    launches = [one for capacity in capacities for one in real_shapes.decode_launches(program(), card, capacity)]
    if not is_exhaustive and card.target != "gfx1100":
        launches = one_of_each_kind(launches)
    assert misfits(launches, card, most_scratch_bytes=0) == []


@each_radeon
def test_prefill_and_vision_kernels_fit(card, tmp_path, is_exhaustive):
    launches = [
        *real_shapes.tower_launches(card, tmp_path),
        *real_shapes.prefill_launches(real_shapes.deepseek(), card),
        *real_shapes.prefill_launches(real_shapes.flash_next(), card),
    ]
    assert misfits(launches if is_exhaustive else one_of_each_kind(launches), card, MOST_PREFILL_SCRATCH_BYTES) == []


# A signature is compared by the kind of each parameter: 0 for a pointer, and otherwise its size.
SIGNATURES = """
#include <hip/hip_runtime_api.h>
#include <array>
#include <cstddef>
#include <type_traits>

template <class... Parameters>
constexpr auto kinds_of(hipError_t (*)(Parameters...)) {
  return std::array<int, sizeof...(Parameters)>{std::is_pointer_v<Parameters> ? 0 : (int)sizeof(Parameters)...};
}
static_assert(sizeof(hipError_t) == sizeof(int));
static_assert(std::is_same_v<decltype(hipGetErrorName), const char*(hipError_t)>);
"""


def kind_of(parameter):
    return ctypes.sizeof(parameter) if parameter in (ctypes.c_int, ctypes.c_uint, ctypes.c_size_t) else 0


def test_the_declarations_agree_with_hips_header():
    rocm.skip_without_rocm()
    struct = "hipDeviceProp_tR0600"
    claims = [f"sizeof({struct}) == {ctypes.sizeof(hip_api.DeviceProperties)}"]
    for name, _ in hip_api.DeviceProperties._fields_:
        if not name.startswith("_gap"):
            field = getattr(hip_api.DeviceProperties, name)
            claims.append(f"offsetof({struct}, {name}) == {field.offset} && sizeof({struct}::{name}) == {field.size}")
    claims += [f"{name} == {constant.value}" for name, constant in hip_api.Constant.__members__.items()]
    for name, parameters in hip_api.PARAMETERS.items():
        kinds = ", ".join(str(kind_of(parameter)) for parameter in parameters)
        claims.append(f"kinds_of({name}) == std::array{{{kinds}}}")

    source = SIGNATURES + "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["c++", "-std=c++20", "-fsyntax-only", "-w", *rocm.HEADER_FLAGS, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
