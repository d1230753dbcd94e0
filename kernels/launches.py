"""Turns steps into CUDA launches: which kernels, specialised how, on what grid. The .cu files give the layouts."""

from collections.abc import Sequence

import attrs

from strata.kernels.abi import C
from strata.kernels.compiler import Kernel
from strata.kernels.formats import Format
from strata.kernels.steps import Matrix, Step

# A product has one block on each multiprocessor, and leaves room there for the next kernel to stage its weights.
# When kernels overlap, two blocks may land on one multiprocessor and none on another. So a large product asks for more
# than half of the shared memory, whether it needs that or not.
STACK_BYTES = 128  # for each thread; the driver would keep 1,024 for every thread that the card can hold
_REGISTER_FILE = 1 << 16
_LARGE_BYTES_PER_SM = 56_000
_SHARED_LEFT_BYTES = 68 << 10
_EXPERT_TILE_BYTES, _COPIERS, _DOWN_TILE, _EXPERT_REGISTERS = 36_000, 16, 128, 64
_SLICED, _ROOM, _LARGE_WARPS, _LARGE_REGS, _SMALL_REGS, _DELTA_REGS = (
    True,
    (68 << 10, 0),
    (32, 20),
    (64, 64),
    (32, 64),
    (64, 128),
)
_WARP_TILE_BYTES = 5500  # a row gets the fewest lanes that keep a warp's staged rows under this


@attrs.frozen
class Card:
    name: str
    architecture: int  # 86 for sm_86
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes: int  # the most that one block can have
    free_bytes: int


@attrs.frozen
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int


class ShapeError(Exception):
    """A step is too large for the card."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def _registers(share: int, threads: int) -> int:
    """For each thread of a block that may have this many. A quarter of the warps share each quarter of the file."""
    return share // round_up(threads, 128) // 8 * 8


def _staged_bytes(size: int) -> int:
    return round_up(size + 19, 16)


def _input_bytes(format: Format, columns: int, rows: int) -> int:
    """Shared memory for the codebook and for dot.cuh's Inputs."""
    return format.codebook_bytes + 16 + rows * round_up(4 * columns if format.is_float else columns * 5 // 4, 16)


@attrs.frozen
class _Part:
    """One matrix of a matvec.cuh launch."""

    format: Format
    columns: int
    items: int
    streams: int = 1
    is_listed: bool = False  # whether only some rows are wanted

    @property
    def pitch(self) -> int:
        blocks, rest = divmod(self.columns, self.format.block_weights)
        return _staged_bytes((blocks + 2 * bool(rest)) * self.format.block_bytes)

    @property
    def size_bytes(self) -> int:
        return self.items * self.streams * self.pitch

    @property
    def slices(self) -> int:
        """0 unless it is multiplied by slices."""
        is_sliced = (
            _SLICED
            and self.format.is_float
            and self.streams == 1
            and self.items <= 1024
            and self.pitch <= 24_000
            and not self.is_listed
        )
        return ceil_div(self.columns, 256) * is_sliced

    @property
    def _slices_pitch(self) -> int:
        return self.slices * _staged_bytes(self.format.bytes_for(256))

    def batch(self, blocks: int) -> int:
        if not self.slices:
            return self.streams
        own = ceil_div(self.items, blocks)
        return ceil_div(own, ceil_div(own, min(11, 60_000 // self._slices_pitch)))

    @property
    def lanes(self) -> int:
        if self.slices:
            return 0
        return next((lanes for lanes in (8, 16) if 32 // lanes * self.streams * self.pitch <= _WARP_TILE_BYTES), 32)

    def cost(self, rows: int) -> int:
        """Relative time. One row is bound by reading; more add decoding and multiplying, counted per 32 weights."""
        if rows == 1:
            return self.size_bytes
        decoding = 0 if self.format.is_float else 20 if self.format.codebook_bytes else 10
        return self.items * self.streams * (self.format.bytes_for(256) // 8 + decoding + 6 * rows)

    @property
    def tiles(self) -> int:
        return ceil_div(self.items, 32 // (self.lanes or 32))

    def shared_bytes(self, warps: int, rows: int, blocks: int) -> int:
        if self.slices:
            batch = self.batch(blocks)
            return batch * self._slices_pitch + 4 * self.slices * round_up(batch * rows, 32)
        return warps * 32 // self.lanes * self.streams * self.pitch + _input_bytes(self.format, self.columns, rows)


@attrs.frozen
class _Launcher:
    step: Step
    capacity: int
    card: Card

    def launch(
        self,
        file: str,
        name: str,
        grid: Sequence[int],
        threads: int,
        shared: int = 0,
        *,
        registers: int = 128,
        **constants: int | str,
    ) -> Launch:
        if shared > self.card.shared_bytes or threads > 1024:
            raise ShapeError(f"its {self.step.name} step needs {threads} threads and {shared} B of shared memory")
        constants["REGISTERS"] = min(registers, _registers(_REGISTER_FILE, threads))
        constants = constants | self.step.shapes() | {"THREADS": threads, "SHARED_BYTES": shared}
        kernel = Kernel(f"{file}.cu", name, self.step.struct.__name__, tuple(sorted(constants.items())))
        x, y, z = (*grid, 1, 1)[:3]
        return Launch(kernel, (x, y, z), threads, shared)

    def matvec(
        self, file: str, name: str, parts: Sequence[_Part], depth: int = 1, spare: int = 0, **constants: int
    ) -> Launch:
        """`depth` is the grid's z, and `spare` blocks follow those of the parts."""
        card, total_bytes = self.card, sum(part.size_bytes for part in parts)
        many = self.capacity > 1
        room = card.shared_bytes - (card.shared_bytes >= 3 * _SHARED_LEFT_BYTES) * _ROOM[many]
        is_large = total_bytes * depth > _LARGE_BYTES_PER_SM * card.multiprocessors

        def shared_bytes(warps: int, rows: int, counts: Sequence[int]) -> int:
            return max(part.shared_bytes(warps, rows, blocks) for part, blocks in zip(parts, counts, strict=True))

        rows = next((n for n in (4, 2) if n <= self.capacity and shared_bytes(4, n, [1] * len(parts)) <= room), 1)
        # Each part has a block, and shares the others by its cost.
        others = max(0, card.multiprocessors // depth - spare - len(parts))
        cost = sum(part.cost(rows) for part in parts)
        counts = [min(part.tiles, 1 + others * part.cost(rows) // cost) for part in parts]
        tiles = max(part.slices or ceil_div(part.tiles, blocks) for part, blocks in zip(parts, counts, strict=True))
        limit = _LARGE_WARPS[many] if is_large else 20  # more would leave too few registers for each
        most = next((warps for warps in range(limit, 1, -1) if shared_bytes(warps, rows, counts) <= room), 1)
        warps = max(min(most, 8), ceil_div(tiles, ceil_div(tiles, most)))
        shared = max(shared_bytes(warps, rows, counts), is_large * (card.shared_bytes // 2 + 1024))
        first, ranges = 0, []
        for i, (part, blocks) in enumerate(zip(parts, counts, strict=True)):
            ranges.append(f"PART({i}, {part.format.name}, {part.lanes}, {part.batch(blocks)}, {first}, {blocks})")
            first += blocks
        grid = (first + spare, ceil_div(self.capacity, rows), depth)
        return self.launch(
            file,
            name,
            grid,
            32 * warps,
            shared,
            registers=max(48, _registers((_LARGE_REGS if is_large else _SMALL_REGS)[many] << 10, 32 * warps)),
            ROWS=rows,
            PARTS=" ".join(ranges),
            **constants,
        )

    def begin(self) -> list[Launch]:
        return [self.launch("window", "begin", [ceil_div(self.step["placement_words"], 4 * 1024)], 1024)]

    def embed(self) -> list[Launch]:
        table = self.step["table"]
        return [self.launch("window", "embed", [self.capacity], 128, TABLE_TYPE=table.format.name, WIDTH=table.columns)]

    def norm(self) -> list[Launch]:
        return [self.launch("window", "rms_norm", [self.capacity], 256)]

    def finish(self) -> list[Launch]:
        return [self.launch("window", "finish", [1], 512)]

    def project(self) -> list[Launch]:
        parts = [_Part(m.format, m.columns, m.rows, is_listed=bool(self.step["common"])) for m in self.step["matrix"]]
        widened = attrs.evolve(self, capacity=self.capacity * self.step["repeats"])
        return [widened.matvec("project", "project", parts, WIDTH=parts[0].columns)]

    def mix(self) -> list[Launch]:
        step = self.step
        down = [_Part(matrix.format, step["width"], matrix.rows) for matrix in (step["down"], step["inject"]) if matrix]
        up = _Part(step["up"].format, step["rank"], step["width"], step["streams"])
        return [
            self.matvec("mix", "mix_down", down, step["streams"], spare=1),
            self.matvec("mix", "mix_up", [up], spare=1),
        ]

    def delta_net(self) -> list[Launch]:
        grid = (self.step["value_heads"], self.capacity)
        keys, values = self.step["key_size"], self.step["value_size"]
        parts = next(n for n in range(4, keys + 1, 4) if keys % n == 0 and n * values >= 2 * keys + values)
        return [
            self.launch(
                "delta_net",
                "delta_net",
                grid,
                parts * values,
                CAPACITY=self.capacity,
                registers=_DELTA_REGS[self.capacity > 1],
            )
        ]

    def attention(self) -> list[Launch]:
        step, rows = self.step, self.capacity
        heads, kv_heads, size, index_heads = step["heads"], step["kv_heads"], step["head_size"], step["index_heads"]
        warps = heads + 2 * kv_heads + index_heads + bool(index_heads)
        launches = [self.launch("attention", "attention_prepare", (warps, rows), 32)]
        if not step["q"]:
            return launches
        if index_heads:
            keys = step["pages"] * C.PAGE_TOKENS // step["index_ratio"]
            launches.append(self.launch("indexer", "index_score", (max(1, ceil_div(keys, 128)), rows), 128))
            launches.append(self.launch("indexer", "index_select", (1, rows), 1024))
        group = heads // kv_heads
        shared = 64 * (2 * size + 16) + 4 * group * size + 256
        launches.append(self.launch("attention", "attend", (step["splits"], rows, kv_heads), 32 * group, shared))
        threads = round_up(max(step["splits"], size), 32)
        return [*launches, self.launch("attention", "attention_join", (heads, rows), threads)]

    def route(self) -> list[Launch]:
        threads = max(256, round_up(self.capacity * self.step["used"], 32))
        return [self.launch("route", "route", [1 + self.capacity], threads, CAPACITY=self.capacity)]

    def experts(self) -> list[Launch]:
        gate, up, down = self.step["gate"], self.step["up"], self.step["down"]
        jobs = min(self.capacity * self.step["used"], self.step["experts"])

        def tile(most: int, *matrices: Matrix) -> int:
            fits = _EXPERT_TILE_BYTES // max(matrix.row_bytes for matrix in matrices)
            return next(rows for rows in (128, 64, 32, 16, 8, 4) if rows <= max(4, min(most, fits)))

        up_tile, down_tile = tile(32, gate, up), tile(_DOWN_TILE, down)
        tiles = [(gate, up_tile), (up, up_tile), (down, down_tile)]
        shared = max(
            _staged_bytes(n * m.row_bytes) + _input_bytes(m.format, m.columns, 1) + 32 * (n + 4) for m, n in tiles
        )
        blocks = _COPIERS + jobs * sum(ceil_div(matrix.rows, n) for matrix, n in tiles)
        launch = self.launch(
            "experts", "experts", [blocks], 256, shared, registers=_EXPERT_REGISTERS,
            COPIERS=_COPIERS, JOBS=jobs, FF=gate.rows, UP_TILE=up_tile, DOWN_TILE=down_tile,
            GATE_TYPE=gate.format.name, UP_TYPE=up.format.name, DOWN_TYPE=down.format.name,
        )  # fmt: skip
        return [launch]

    def combine(self) -> list[Launch]:
        return [self.launch("route", "combine", (ceil_div(self.step["width"], 256), self.capacity), 256)]

    def ngram_rows(self) -> list[Launch]:
        return [self.launch("ngram", "ngram_rows", [self.capacity], 256)]

    def ngram_mix(self) -> list[Launch]:
        return [self.launch("ngram", "ngram_mix", (self.step["streams"], self.capacity), 1024)]

    def draft_window(self) -> list[Launch]:
        return [self.launch("draft", "draft_window", [1], 256)]

    def draft_input(self) -> list[Launch]:
        return [self.launch("draft", "draft_input", (2 * self.step["streams"], self.capacity), 512)]

    def sample(self) -> list[Launch]:
        blocks = ceil_div(self.step["vocabulary"], 8 * C.CHUNK_TOKENS)
        return [
            self.launch("sample", "sample_adjust", (blocks, self.capacity), 256),
            self.launch("sample", "sample_choose", (1, self.capacity), 1024),
        ]


def launches(step: Step, capacity: int, card: Card) -> list[Launch]:
    """The launches that run a step for up to `capacity` rows."""
    result: list[Launch] = getattr(_Launcher(step, capacity, card), step.name)()
    return result
