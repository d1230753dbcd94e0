"""The constants and the plain structs that Python shares with the CPU library and the CUDA kernels.

Each mirrors the declaration of the same name in kernels/common, where the protocol and the fields are described.
tests/kernels/test_abi.py has the C compiler confirm every value, type and offset. The structs that are the arguments
of steps are in kernels/ops.
"""

from collections.abc import Sequence
from ctypes import Array, c_float, c_int32, c_uint16, c_uint32, c_uint64
from pathlib import Path
from typing import Annotated, Final

from strata.kernels.c_types import F32, I32, U32, U64, ZEROS, Struct, c_struct

SOURCES = Path(__file__).parent  # holds the folders common, cuda and cpu

# window.h

MAX_ROWS: Final = 64  # of a decode window
PAGE_TOKENS: Final = 64
MAX_BIASES: Final = 1024
MAX_LOGPROBS: Final = 20
MAX_LANDINGS: Final = 63
MAX_FETCHES: Final = 32  # in one layer
MAX_GUESSES: Final = 4  # the experts of one layer that may be prefetched
MAX_PREFETCH_WARPS: Final = 128
EXPERT_MATRICES: Final = 3
MOST_POOL_PICKS: Final = 2048  # in one layer of a prefill pass
MAX_DRAFTS: Final = 7
SLOT_UNIT: Final = 256  # an expert slot is named by its offset in the arena, in units of this many bytes
READ_AHEAD_BYTES: Final = 131072
TICKET_END: Final = 1023
DEADLINE_S: Final = 20

# The values of Mailbox.fault.
FAULT_NONE: Final = 0
FAULT_ABORTED: Final = 1
FAULT_GPU_LATE: Final = 2
FAULT_READ: Final = 3

# The places of an expert, as the expert table holds them. AT_VRAM + n is the expert slot at n * SLOT_UNIT.
AT_DRIVE: Final = 0
AT_RAM: Final = 1
AT_LOCKED: Final = 2
AT_VRAM: Final = 3

# The values of Pick.route.
BY_HIT: Final = 0
BY_PREFETCH: Final = 1
BY_FETCH: Final = 2
BY_CPU: Final = 3
BY_SKIP: Final = 4


@c_struct
class Row(Struct):
    """One token of a decode window."""

    token: I32 = 0
    position: I32 = 0
    slot: I32 = 0
    page: I32 = 0
    earlier: I32 = 0
    awaited: I32 = 0
    source: I32 = 0


@c_struct
class Run(Struct):
    """One sequence's consecutive rows in a decode window."""

    first: I32 = 0
    count: I32 = 0
    replay: I32 = 0
    sampled: I32 = 0
    output: I32 = 0
    next_token: I32 = 0
    next_page: I32 = 0
    drafts: I32 = 0


@c_struct
class Output(Struct):
    """A row whose logits are wanted."""

    row: I32 = 0
    choice: I32 = 0
    given: I32 = 0
    token: I32 = 0
    masked: I32 = 0


@c_struct
class Window(Struct):
    """Everything that the host says about one decode window."""

    serial: U64 = 0
    rows: I32 = 0
    runs: I32 = 0
    outputs: I32 = 0
    padding: I32 = 0
    row: Annotated[Array[Row], Row * MAX_ROWS] = ZEROS
    run: Annotated[Array[Run], Run * MAX_ROWS] = ZEROS
    output: Annotated[Array[Output], Output * MAX_ROWS] = ZEROS


@c_struct
class Sampling(Struct):
    """One sequence's sampling options, as the sampling kernels read them."""

    seed: U64 = 0
    temperature: F32 = 0
    top_p: F32 = 0
    min_p: F32 = 0
    presence_penalty: F32 = 0
    frequency_penalty: F32 = 0
    repeat_penalty: F32 = 0
    top_k: I32 = 0
    repeat_last_n: I32 = 0
    reply_start: I32 = 0
    logprobs: I32 = 0
    biases: I32 = 0
    bias_token: Annotated[Sequence[int], c_int32 * MAX_BIASES] = ZEROS
    bias: Annotated[Sequence[float], c_float * MAX_BIASES] = ZEROS


@c_struct
class Choice(Struct):
    """A sampled, scored or drafted token, with its log-probability and its best alternatives."""

    token: I32 = 0
    logprob: F32 = 0
    top_token: Annotated[Sequence[int], c_int32 * MAX_LOGPROBS] = ZEROS
    top_logprob: Annotated[Sequence[float], c_float * MAX_LOGPROBS] = ZEROS


@c_struct
class Landings(Struct):
    """The free expert slots of one size that a window's fetches may land in."""

    count: I32 = 0
    place: Annotated[Sequence[int], c_uint32 * MAX_LANDINGS] = ZEROS


@c_struct
class Pick(Struct):
    """One row's choice of one expert, and how that expert was computed."""

    expert: I32 = 0
    route: I32 = 0
    landed: U32 = 0
    weight: F32 = 0


@c_struct
class Job(Struct):
    """One expert and the picks that it is to compute."""

    expert: I32 = 0
    count: I32 = 0
    place: U32 = 0
    landed: U32 = 0
    copied: Annotated[Sequence[int], c_uint32 * 2] = ZEROS
    multiplied: U32 = 0
    guess: Annotated[int, c_uint16] = 0
    pool_rows: Annotated[int, c_uint16] = 0
    pick: Annotated[Sequence[int], c_uint16 * MAX_ROWS] = ZEROS


@c_struct
class GuessedMatrix(Struct):
    """One matrix that the prefetcher is to copy."""

    source: U64 = 0
    target: U64 = 0
    bytes: U32 = 0
    first_piece: U32 = 0


@c_struct
class Guesses(Struct):
    """The experts that a layer is likeliest to miss."""

    expert: Annotated[Sequence[int], c_int32 * MAX_GUESSES] = ZEROS
    matrix: Annotated[Sequence[GuessedMatrix], GuessedMatrix * (MAX_GUESSES * EXPERT_MATRICES)] = ZEROS


@c_struct
class PrefetchSignals(Struct):
    """The words that the prefetcher and the layers signal with."""

    request: U64 = 0
    request_line: Annotated[Sequence[int], c_uint64 * 14] = ZEROS
    silent_windows: U64 = 0
    progress: Annotated[Sequence[int], c_uint64 * MAX_PREFETCH_WARPS] = ZEROS


@c_struct
class Mailbox(Struct):
    """The doorbell between the GPU and the CPU pool. The `_line` fields give each word a cache line to itself."""

    bell: U64 = 0
    bell_line: Annotated[Sequence[int], c_uint64 * 15] = ZEROS
    answer: U64 = 0
    answer_line: Annotated[Sequence[int], c_uint64 * 15] = ZEROS
    progress: U64 = 0
    progress_line: Annotated[Sequence[int], c_uint64 * 15] = ZEROS
    patience_ns: U64 = 0
    began_ns: U64 = 0
    timed_out: U64 = 0
    fault: U32 = 0


# steps.h

MAX_MATRICES: Final = 5  # of one projection step
CHUNK_TOKENS: Final = 256  # the sampler sums the vocabulary in chunks of this size
MAX_PICTURES: Final = 1024  # of one sequence

SINKHORN_STREAMS: Final = 4
SINKHORN_LOGITS: Final = 24
SINKHORN_SLICE: Final = 64  # the columns that a block of the GPU sums
SINKHORN_SUMS: Final = 26

# The formats of a key or a value in a KV page.
KV_FP16: Final = 0
KV_INT8: Final = 1
KV_Q4: Final = 2


@c_struct
class Matrix(Struct):
    """A weight matrix at its address. Before addresses are known, it is a `steps.Matrix`."""

    data: U64 = 0
    codebook: U64 = 0
    type: I32 = 0
    rows: I32 = 0
    columns: I32 = 0
    row_bytes: I32 = 0


@c_struct
class PictureSpan(Struct):
    """One picture's rows in a sequence."""

    first: I32 = 0
    end: I32 = 0
    across: I32 = 0
    time: I32 = 0
    time_after: I32 = 0


@c_struct
class Pictures(Struct):
    """The pictures of one sequence slot."""

    count: I32 = 0
    span: Annotated[Array[PictureSpan], PictureSpan * MAX_PICTURES] = ZEROS


@c_struct
class Plan(Struct):
    """How the route step has divided one layer's experts among hits, fetches and the CPU pool."""

    hits: I32 = 0
    fetches: I32 = 0
    cpu_picks: I32 = 0
    prefetched_pieces: I32 = 0
    cpu_pick: Annotated[Sequence[int], c_uint16 * 1024] = ZEROS


@c_struct
class Chunk(Struct):
    """The sampler's summary of CHUNK_TOKENS logits."""

    top: F32 = 0
    total: F32 = 0
    adjusted_top: F32 = 0


# latent.h

# The values of Latent.candidate_role.
CANDIDATES_IGNORED: Final = 0
CANDIDATES_MADE: Final = 1
CANDIDATES_USED: Final = 2

# tower.h

PATCH_SIDE: Final = 16  # in pixels
MERGE_SIDE: Final = 2  # the patches along the side of a token
COLOURS: Final = 3

# The values of TowerActivate.activation.
ACTIVATION_NONE: Final = 0
ACTIVATION_TANH_GELU: Final = 1
ACTIVATION_ERF_GELU: Final = 2

# prompt.h

MOST_EXACT_PICKS: Final = 16  # of an expert in a chunk, if it is to have the same bits on the GPU and the CPU
SLAB_GROUPS: Final = 2  # the quant groups of a QuantisedSlab
SLAB_COLUMNS: Final = 64
DELTA_ROWS: Final = 32  # DeltaNet's prefill takes the rows in chunks of this size
DELTA_SQUARE: Final = DELTA_ROWS * DELTA_ROWS


@c_struct
class Span(Struct):
    """The consecutive rows of one sequence that a prefill launch works on."""

    residual: U64 = 0
    slot: I32 = 0
    position: I32 = 0
    count: I32 = 0
    replay: I32 = 0
    done: I32 = 0
    row: I32 = 0


@c_struct
class Tile(Struct):
    """Some picks of one expert in a prefill pass."""

    expert: I32 = 0
    first: I32 = 0
    count: I32 = 0
    place: U32 = 0


@c_struct
class SlabScales(Struct):
    """What the codes of a QuantisedSlab stand for."""

    step: Annotated[Sequence[float], c_float * SLAB_GROUPS] = ZEROS
    code_sum: Annotated[Sequence[float], c_float * SLAB_GROUPS] = ZEROS


@c_struct
class QuantisedSlab(Struct):
    """Some columns of an input row of a prefill product in int8."""

    codes: Annotated[Sequence[int], c_uint32 * (SLAB_COLUMNS // 4)] = ZEROS
    scales: Annotated[SlabScales, SlabScales] = ZEROS


@c_struct
class DeltaKeys(Struct):
    """The normalised queries and keys of one DeltaNet chunk, for 32 channels of a key head."""

    q: Annotated[Sequence[int], c_uint16 * DELTA_SQUARE] = ZEROS
    k: Annotated[Sequence[int], c_uint16 * DELTA_SQUARE] = ZEROS
    k_transposed: Annotated[Sequence[int], c_uint16 * DELTA_SQUARE] = ZEROS


@c_struct
class DeltaChunk(Struct):
    """What DeltaNet's recurrence needs of one chunk, for one value head."""

    solved: Annotated[Sequence[int], c_uint16 * DELTA_SQUARE] = ZEROS
    scores: Annotated[Sequence[int], c_uint16 * DELTA_SQUARE] = ZEROS
    from_start: Annotated[Sequence[float], c_float * DELTA_ROWS] = ZEROS
    to_end: Annotated[Sequence[float], c_float * DELTA_ROWS] = ZEROS
