"""Turns the steps of a prompt pass (prompt.h) into CUDA launches, whose grids grow with the rows."""

from ctypes import sizeof

import attrs

from strata.kernels import abi
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import Launcher, kv_pair_bytes, staged_bytes
from strata.kernels.sizes import ceil_div, round_up
from strata.kernels.steps import Matrix, Step


@attrs.frozen
class RowLaunch:
    """Its grid has a y for every `per` of `repeats` times the rows, and `extra` more."""

    launch: Launch
    per: int = 1
    repeats: int = 1
    extra: int = 0

    def grid(self, rows: int) -> tuple[int, int, int]:
        x, _, z = self.launch.grid
        return x, ceil_div(rows * self.repeats, self.per) + self.extra, z


def expert_tile(card: Card) -> int:
    """The most picks of one expert that a block takes."""
    return 128 if card.shared_bytes >= 160 << 10 else 64 if card.shared_bytes >= 96 << 10 else 32


def _product_bytes(a: Matrix, b: Matrix, warps: int, tile: int) -> int:
    pitches = (staged_bytes(m.format.bytes_for(max(m.format.block_weights, 128))) | 16 for m in (a, b))
    books = a.format.codebook_bytes + (a.format != b.format) * b.format.codebook_bytes + 32
    return 16 * warps * sum(pitches) + books + tile * (2 * 256 + 8)


@attrs.frozen
class _PromptLauncher(Launcher):
    experts: int

    def by_row(self, file: str, name: str, blocks: int = 1, threads: int = 256, **constants: int | str) -> RowLaunch:
        return RowLaunch(self.launch(file, name, [blocks], threads, 0, **constants))

    def once(self, launch: Launch) -> RowLaunch:
        return RowLaunch(launch, repeats=0, extra=1)

    def _row_threads(self) -> int:
        quads = self.step["width"] // 4
        return round_up(ceil_div(quads, ceil_div(quads, 384)), 32)

    def rows(self) -> list[RowLaunch]:
        """The steps whose one kernel has their name and a block for each row."""
        return [self.by_row("prompt_rows", self.step.name, threads=self._row_threads())]

    mix_low = mix_mean = prompt_add = to_host = from_host = rows

    def prompt_embed(self) -> list[RowLaunch]:
        table = self.step["table"]
        return [self.by_row("prompt_rows", "prompt_embed", 1, 128, TABLE_TYPE=table.format.name, WIDTH=table.columns)]

    def prompt_norm(self) -> list[RowLaunch]:
        return [self.by_row("prompt_rows", "prompt_norm", self.step["streams"], 128)]

    def keep_recent(self) -> list[RowLaunch]:
        return [self.once(self.launch("prompt_rows", "keep_recent", [self.step["kept"]], 1024))]

    def set_places(self) -> list[RowLaunch]:
        return [self.once(self.launch("prompt_rows", "set_places", [1], 512))]

    def far_pages(self) -> list[RowLaunch]:
        return [self.once(self.launch("prompt_rows", "far_pages", [16], 512))]

    def ngram_mix(self) -> list[RowLaunch]:
        return [
            self.by_row("prompt_rows", name, self.step["streams"]) for name in ("ngram_gate_rows", "ngram_convolve")
        ]

    def product(self) -> list[RowLaunch]:
        step, a = self.step, self.step["matrix"]
        b, needed = step["up"] or a, ceil_div(a.rows, 16 if step["up"] else 32)  # warps
        if step["used"]:
            shapes = [(warps, expert_tile(self.card)) for warps in (8, 4, 2, 1)]
        elif needed <= 4:  # too few for the card, unless the rows are spread over many blocks
            shapes = [(4, 32), (2, 32), (1, 32)]
        else:
            shapes = [(needed, 64)] * (8 < needed <= 12) + [
                (8, 128),
                (8, 64),
                (4, 64),
                (4, 32),
                (2, 32),
                (1, 32),
            ]
        warps, tile = next((s for s in shapes if _product_bytes(a, b, *s) <= self.card.shared_bytes), shapes[-1])
        launch = self.launch(
            "product", "product", (ceil_div(needed, warps), 1, step["splits"]), 32 * warps,
            _product_bytes(a, b, warps, tile), REGISTERS=255, TILE=tile, DEPTH=a.columns, GATED=int(bool(step["up"])),
            IS_NARROW=int(needed < warps), TYPE_A=a.format.name, TYPE_B=b.format.name,
        )  # fmt: skip
        return [RowLaunch(launch, tile, step["used"] or step["repeats"], bool(step["used"]) * self.experts)]

    def delta_net(self) -> list[RowLaunch]:
        step, file = self.step, "prompt_delta_net"
        heads, strips = step["value_heads"], ceil_div(step["value_size"], 16)
        # Blocks take half a head if each can then have a multiprocessor.
        warps = min(strips, 4 if 2 * heads <= self.card.multiprocessors else 8)
        staged = ceil_div(step["key_size"], 32) * sizeof(abi.DeltaKeys) + sizeof(abi.DeltaChunk)
        grid = (ceil_div(strips, warps), 1, heads)
        prepare = self.launch(file, "delta_prepare", [step["key_heads"] + heads], 128, REGISTERS=96)
        return [
            RowLaunch(prepare, per=abi.DELTA_ROWS),
            self.once(self.launch(file, "delta_recur", grid, 32 * warps, 2 * staged, REGISTERS=255)),
            RowLaunch(self.launch(file, "delta_output", [ceil_div(heads, 8)], 256, REGISTERS=48), per=4),
        ]

    def prepare(self) -> list[RowLaunch]:
        step = self.step
        heads = 2 * step["kv_heads"] + 1 + bool(step["q"]) * (step["heads"] + step["index_heads"])
        return [self.by_row("prompt_attention", "prompt_prepare", ceil_div(heads, 4), 128)]

    def index(self) -> list[RowLaunch]:
        score = self.launch(
            "prompt_attention", "prompt_score", [ceil_div(self.card.multiprocessors, 4)], 256, REGISTERS=255
        )
        return [RowLaunch(score, per=128), self.by_row("prompt_attention", "prompt_select", 1, 1024, REGISTERS=32)]

    def attend(self) -> list[RowLaunch]:
        step = self.step
        group, size = step["heads"] // step["kv_heads"], step["head_size"]
        rows = 1 if step["index_heads"] else max(1, 16 // group)
        warp_bytes = 1024 * ceil_div(size, 32) + 256 * (
            kv_pair_bytes(step["key_type"], step["value_type"], size) // 64 * 4 + 6
        )
        warps = max(1, min(4, self.card.shared_bytes // warp_bytes))
        grid = (ceil_div(group, 16), 1, step["kv_heads"])
        launch = self.launch(
            "prompt_attention", "prompt_attend", grid, 32 * warps, warps * warp_bytes, REGISTERS=255, ROWS=rows
        )
        return [RowLaunch(launch, per=warps * rows)]

    def route(self) -> list[RowLaunch]:
        order = self.launch("prompt_route", "prompt_order", [1], 1024, TILE=expert_tile(self.card))
        return [RowLaunch(self.launch("prompt_route", "prompt_choose", [1], 256), per=8), self.once(order)]


def prefill_launches(step: Step, experts: int, card: Card) -> list[RowLaunch]:
    result: list[RowLaunch] = getattr(_PromptLauncher(step, 0, card, experts), step.name)()
    return result
