"""Turns steps into CUDA launches: which kernels, specialised how, on what grid. The .cu files give the layouts."""

from collections.abc import Sequence

import attrs

from strata.kernels.abi import C
from strata.kernels.compiler import Kernel
from strata.kernels.formats import Format
from strata.kernels.steps import Matrix, Step

# A product takes about half of each multiprocessor, so that the next kernel can stage its weights beside it.
_BLOCKS_PER_SM = 2
_WARP_TILE_BYTES = 5500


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


def _staged_bytes(size: int) -> int:
    return round_up(size + 19, 16)


def _input_bytes(format: Format, columns: int, rows: int) -> int:
    """Shared memory for the codebook and for dot.cuh's Inputs."""
    return format.codebook_bytes + 16 + round_up(rows * (4 * columns if format.is_float else columns * 5 // 4), 16)


@attrs.frozen
class _Part:
    """One matrix of a matvec.cuh launch."""

    format: Format
    columns: int
    items: int
    planes: int = 1

    @property
    def item_bytes(self) -> int:
        blocks, rest = divmod(self.columns, self.format.block_weights)
        return self.planes * _staged_bytes((blocks + 2 * bool(rest)) * self.format.block_bytes)

    @property
    def lanes(self) -> int:
        return next((lanes for lanes in (8, 16) if 32 // lanes * self.item_bytes <= _WARP_TILE_BYTES), 32)

    def shared_bytes(self, warps: int, rows: int) -> int:
        return warps * (32 // self.lanes) * self.item_bytes + _input_bytes(self.format, self.columns, rows)


@attrs.frozen
class _Launcher:
    step: Step
    capacity: int
    card: Card

    def launch(
        self, file: str, name: str, grid: Sequence[int], threads: int, shared: int = 0, **constants: int | str
    ) -> Launch:
        if shared > self.card.shared_bytes or threads > 1024:
            raise ShapeError(f"its {self.step.name} step needs {threads} threads and {shared} B of shared memory")
        constants |= self.step.shapes() | {"THREADS": threads, "SHARED_BYTES": shared}
        x, y, z = (*grid, 1, 1)[:3]
        return Launch(
            Kernel(f"{file}.cu", name, self.step.struct.__name__, tuple(sorted(constants.items()))),
            (x, y, z),
            threads,
            shared,
        )

    def matvec(
        self, file: str, name: str, parts: Sequence[_Part], depth: int = 1, spare: int = 0, **constants: int
    ) -> Launch:
        """`depth` is the grid's z, and `spare` blocks follow those of the parts."""
        choices = [(rows, warps) for rows in (4, 2, 1) if rows <= self.capacity for warps in (8, 4)] + [(1, 2), (1, 1)]
        for rows, warps in choices:
            shared = max(part.shared_bytes(warps, rows) for part in parts)
            if shared <= self.card.shared_bytes:
                break
        total_bytes = sum(part.items * part.item_bytes for part in parts)
        first, ranges = 0, []
        for i, part in enumerate(parts):
            tiles = ceil_div(part.items, warps * 32 // part.lanes)
            share = _BLOCKS_PER_SM * self.card.multiprocessors * part.items * part.item_bytes
            rounds = ceil_div(tiles, ceil_div(share, total_bytes * depth))
            blocks = ceil_div(tiles, rounds)
            ranges.append(f"PART({i}, {part.format.name}, {part.lanes}, {first}, {blocks})")
            first += blocks
        grid = (first + spare, ceil_div(self.capacity, rows), depth)
        return self.launch(file, name, grid, 32 * warps, shared, ROWS=rows, PARTS=" ".join(ranges), **constants)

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
        parts = [_Part(matrix.format, matrix.columns, matrix.rows) for matrix in self.step["matrix"]]
        return [self.matvec("project", "project", parts, WIDTH=parts[0].columns)]

    def mix(self) -> list[Launch]:
        step = self.step
        down = [_Part(matrix.format, step["width"], matrix.rows) for matrix in (step["down"], step["inject"]) if matrix]
        up = _Part(step["up"].format, step["rank"], step["width"], step["streams"])
        return [self.matvec("mix", "mix_down", down, step["streams"], spare=1), self.matvec("mix", "mix_up", [up])]

    def delta_net(self) -> list[Launch]:
        grid = (self.step["value_heads"], self.capacity)
        return [self.launch("delta_net", "delta_net", grid, 4 * self.step["value_size"], CAPACITY=self.capacity)]

    def attention(self) -> list[Launch]:
        step, rows = self.step, self.capacity
        heads, kv_heads, size, index_heads = step["heads"], step["kv_heads"], step["head_size"], step["index_heads"]
        warps = heads + 2 * kv_heads + index_heads + bool(index_heads)
        launches = [self.launch("attention", "attention_prepare", (warps, rows), 32)]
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
        return [self.launch("route", "route", [1], threads, CAPACITY=self.capacity)]

    def experts(self) -> list[Launch]:
        gate, up, down = self.step["gate"], self.step["up"], self.step["down"]
        jobs = min(self.capacity * self.step["used"], self.step["experts"])

        def launch(name: str, matrices: Sequence[Matrix], planned_earlier: bool, **types: str) -> Launch:
            widest = max(matrix.row_bytes for matrix in matrices)
            tile = next((tile for tile in (64, 32, 16, 8) if tile * widest <= 36_000), 4)
            shared = max(_staged_bytes(tile * m.row_bytes) + _input_bytes(m.format, m.columns, 1) for m in matrices)
            grid = (len(matrices) * ceil_div(matrices[0].rows, tile), jobs)
            constants = {"TILE": tile, "FF": gate.rows, "PLANNED_EARLIER": int(planned_earlier), **types}
            return self.launch("experts", name, grid, min(256, 8 * tile), shared, **constants)

        # The shared expert's kernel runs between the plan and these, so they can stage weights before they wait.
        return [
            launch(
                "experts_up", (gate, up), self.step["has_shared"], GATE_TYPE=gate.format.name, UP_TYPE=up.format.name
            ),
            launch("experts_down", (down,), True, DOWN_TYPE=down.format.name),
        ]

    def combine(self) -> list[Launch]:
        return [self.launch("route", "combine", (ceil_div(self.step["width"], 256), self.capacity), 256)]

    def ngram_rows(self) -> list[Launch]:
        return [self.launch("ngram", "ngram_rows", [self.capacity], 256)]

    def ngram_mix(self) -> list[Launch]:
        return [self.launch("ngram", "ngram_mix", (self.step["streams"], self.capacity), 1024)]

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
