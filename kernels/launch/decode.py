"""Turns steps into CUDA launches: which kernels, specialised how, on what grid. The .cu files give the layouts."""

import attrs

from strata.kernels import abi
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import Launcher, input_bytes, staged_bytes
from strata.kernels.launch.matvec import Part, matvec
from strata.kernels.sizes import ceil_div, round_up
from strata.kernels.steps import Matrix, Step

_EXPERT_TILE_BYTES, _COPIERS = 36_000, 16


class _WindowLauncher(Launcher):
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
        step = self.step
        parts = [Part(matrix.format, matrix.columns, matrix.rows) for matrix in step["matrix"]]
        widened = attrs.evolve(self, capacity=self.capacity * step["repeats"])
        return [matvec(widened, "project", "project", parts, WIDTH=parts[0].columns)]

    def mix(self) -> list[Launch]:
        step = self.step
        down = [
            Part(matrix.format, step["width"], matrix.rows).sliced()
            for matrix in (step["down"], step["inject"])
            if matrix
        ]
        up = Part(step["up"].format, step["rank"], step["width"], step["streams"])
        return [
            matvec(self, "mix", "mix_down", down, step["streams"], spare=1),
            matvec(self, "mix", "mix_up", [up], spare=1),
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
                REGISTERS=64 if self.capacity == 1 else 128,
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
            keys = step["pages"] * abi.PAGE_TOKENS // step["index_ratio"]
            launches.append(self.launch("indexer", "index_score", (max(1, ceil_div(keys, 128)), rows), 128))
            launches.append(self.launch("indexer", "index_select", (1, rows), 1024))
        group = heads // kv_heads
        shared = 64 * (2 * size + 16) + 4 * group * size + 256
        launches.append(self.launch("attention", "attend", (step["splits"], rows, kv_heads), 32 * group, shared))
        threads = round_up(max(step["splits"], size), 32)
        return [*launches, self.launch("attention", "attention_join", (heads, rows), threads)]

    def route(self) -> list[Launch]:
        rows, down = min(self.capacity, 4), self.step["shared_down"]
        warps = max(8, ceil_div(self.capacity * self.step["used"], 32))
        if not down:
            grid = (1 + rows, ceil_div(self.capacity, rows))
            return [self.launch("route", "route", grid, 32 * warps, CAPACITY=self.capacity, ROWS=rows, PARTS="")]
        part, card = Part(down.format, down.columns, down.rows), self.card
        beside_plan = attrs.evolve(
            self, card=attrs.evolve(card, shared_bytes=card.shared_bytes - 8 * self.step["experts"] - 5000)
        )
        return [
            matvec(
                beside_plan,
                "route",
                "route",
                [part],
                spare=1 + rows,
                least_warps=warps,
                CAPACITY=self.capacity,
            )
        ]

    def experts(self) -> list[Launch]:
        gate, up, down = self.step["gate"], self.step["up"], self.step["down"]
        jobs = min(self.capacity * self.step["used"], self.step["experts"])

        def tile(most: int, *matrices: Matrix) -> int:
            fits = _EXPERT_TILE_BYTES // max(matrix.row_bytes for matrix in matrices)
            return next(rows for rows in (64, 32, 16, 8, 4) if rows <= max(4, min(most, fits)))

        up_tile, down_tile = tile(32, gate, up), tile(64, down)
        tiles = [(gate, up_tile), (up, up_tile), (down, down_tile)]
        shared = max(
            staged_bytes(n * m.row_bytes) + input_bytes(m.format, m.columns, 1) + 32 * (n + 4) for m, n in tiles
        )
        blocks = _COPIERS + jobs * sum(ceil_div(matrix.rows, n) for matrix, n in tiles)
        launch = self.launch(
            "experts", "experts", [blocks], 256, shared, REGISTERS=64,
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
        blocks = ceil_div(self.step["vocabulary"], 8 * abi.CHUNK_TOKENS)
        return [
            self.launch("sample", "sample_adjust", (blocks, self.capacity), 256),
            self.launch("sample", "sample_choose", (1, self.capacity), 1024),
        ]


def launches(step: Step, capacity: int, card: Card) -> list[Launch]:
    """The launches that run a step for up to `capacity` rows."""
    result: list[Launch] = getattr(_WindowLauncher(step, capacity, card), step.name)()
    return result
