"""The steps of a prompt pass (prompt.h), derived from those of a window, so that an architecture is written once."""

from ctypes import sizeof
from typing import Any

import attrs

from strata.kernels import abi
from strata.kernels.abi import C
from strata.kernels.launch.base import kv_pair_bytes
from strata.kernels.sizes import ceil_div, round_up
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer, Step
from strata.program.program import Program

MOST_CHUNK_ROWS = 8192
ROW_UNIT = abi.SLOT_UNIT  # working buffers have room for a multiple of it, so their offsets are linear in the rows
NGRAM_ROWS = 1024  # read at a time; from a drive that takes about 0.1 s
_SCORES_BYTES = 128 << 20  # the indexer takes as many rows at a time as have their scores in this


@attrs.frozen
class PrefillExperts:
    layer: int
    products: tuple[list[Step], list[Step]]  # by each of the two tables of places; the first has the shared expert's
    to_host: Step
    on_pool: Step
    from_host: Step
    add: Step


@attrs.frozen
class PrefillLayer:
    """The n-grams have one of their own, with only the first two parts."""

    ngram_rows: Step | None  # for the pool, before the others
    mixing: list[Step]  # those that look at earlier rows; they leave their result in the residual alone
    routing: list[Step]  # the rest, up to the choice of experts
    state: range  # its bytes of a slot
    experts: PrefillExperts | None


@attrs.frozen
class PrefillExchange:
    """In page-locked RAM."""

    places: Buffer  # two tables
    picks: Buffer  # each one's expert
    pool_picks: Buffer
    pool_jobs: Buffer


@attrs.frozen
class PrefillProgram:
    layers: list[PrefillLayer]
    exchange: PrefillExchange
    shared: list[Buffer]
    kept: dict[Buffer, int]  # working buffers for the whole of a layer, with their bytes for each row
    frames: list[dict[Buffer, int]]  # and those that take turns with the same bytes
    score_rows: int
    residual_row_bytes: int

    def lay_out(self, rows: int) -> tuple[dict[Buffer, int], int]:
        """The working buffers' offsets for chunks of up to `rows`, and their end."""
        offsets: dict[Buffer, int] = {}

        def place(buffers: dict[Buffer, int], at: int) -> int:
            for buffer, row_bytes in buffers.items():
                size_bytes = buffer.size_bytes + rows * row_bytes
                offsets[buffer], at = at, at + round_up(size_bytes + 32, abi.SLOT_UNIT)
            return at

        start = place(self.kept, 0)
        return offsets, max(place(frame, start) for frame in self.frames)

    def device_steps(self) -> list[Step]:
        steps = [step for layer in self.layers for step in (*layer.mixing, *layer.routing)]
        for experts in filter(None, (layer.experts for layer in self.layers)):
            steps += [*experts.products[0], *experts.products[1], experts.to_host, experts.from_host, experts.add]
        return steps


class _Deriver:
    """Has a method for each step of a window. A projection is made when a later step asks for it, in its type."""

    def __init__(self, program: Program) -> None:
        shape, limits = self._shape, self._limits = program.shape, program.limits
        self._rows = min(MOST_CHUNK_ROWS, round_up(limits.context, ROW_UNIT))
        self.kept: dict[Buffer, int] = {}
        self.frames: list[dict[Buffer, int]] = [{}]
        self.shared: list[Buffer] = []
        self.layers: list[PrefillLayer] = []
        self._steps: list[Step] = []
        self._mixing: list[Step] = []
        self._ngram_rows: Step | None = None
        self._states = iter(program.layer_states)
        self._products: dict[Pointer, Matrix] = {}
        self._input = self._y = self._x = self._new(2 * shape.width, self.kept)
        self._gates = self._new(4 * shape.streams, self.kept)
        self._places = self._new(0, self.kept, fixed_bytes=4 * shape.experts)
        self.score_rows = self._rows
        sizes = [8 * shape.experts, 4 * self._rows * shape.used]
        self._pool_picks = min(abi.MOST_POOL_PICKS, self._rows * shape.used)
        sizes += (4 * self._pool_picks, (1 + shape.experts) * sizeof(abi.Job))
        self.exchange = PrefillExchange(*(self._in_ram(size).buffer for size in sizes))
        self._pool_x, self._pool_out = (self._in_ram(4 * self._pool_picks * shape.width) for _ in range(2))

    def _in_ram(self, size_bytes: int) -> Pointer:
        self.shared.append(Buffer(Kind.SHARED, size_bytes))
        return self.shared[-1].at()

    def _new(self, row_bytes: int, frame: dict[Buffer, int] | None = None, fixed_bytes: int = 0) -> Pointer:
        buffer = Buffer(Kind.SCRATCH, fixed_bytes)
        (self.frames[-1] if frame is None else frame)[buffer] = row_bytes
        return buffer.at()

    def _step(self, name: str, struct: Any, label: str = "", /, **fields: object) -> None:
        self._steps.append(Step(name, struct, fields, label))

    def _multiply(self, label: str, matrix: Matrix, x: Pointer, floats: bool = False, **fields: Any) -> Pointer:
        fields = {"splits": 1, "repeats": 1, **fields}
        out = self._new((4 if floats else 2) * matrix.rows * fields["splits"])
        self._step("product", C.Product, label, matrix=matrix, x=x, out=out, float_out=floats, **fields)
        return out

    def _projected(self, step: Step, *names: str, floats: bool = False) -> dict[str, Pointer]:
        wanted = (name for name in names if step[name])
        return {name: self._multiply(name, self._products[step[name]], self._input, floats) for name in wanted}

    def _normalise(self, out: Pointer, weight: Pointer, eps: float, streams: int, **fields: object) -> None:
        fields = {"x_streams": streams, "weight_streams": streams, "out_pitch": self._shape.width, **fields}
        self._step(
            "prompt_norm",
            C.PromptNorm,
            out=out,
            weight=weight,
            eps=eps,
            streams=streams,
            width=self._shape.width,
            **fields,
        )

    def _keep(self, step: Step, x: Pointer, ring: str, width: int, count: int) -> None:
        fields = _same(step, "slot_bytes", "ring_rows")
        if count:
            self._step("keep_recent", C.KeepRecent, x=x, ring=step[ring], width=width, kept=count, **fields)

    def _add(self, step: Step, **fields: object) -> Step:
        fields |= {"gates": step["gates"] and self._gates, "width": self._shape.width}
        return Step("prompt_add", C.PromptAdd, fields | _same(step, "scale", "streams"))

    def end_layer(self, experts: PrefillExperts | None = None) -> None:
        if self._steps:
            mixing, routing = self._mixing or self._steps, self._steps[len(self._mixing or self._steps) :]
            self.layers.append(PrefillLayer(self._ngram_rows, mixing, routing, next(self._states), experts))
        self._steps, self._mixing, self._ngram_rows = [], [], None

    def begin(self, step: Step) -> None:
        self._history = step["history"]

    def embed(self, step: Step, **fields: object) -> None:
        fields |= {"history": self._history, "pages": self._limits.pages}
        if not step.drafts or "out" in fields:
            self._step("prompt_embed", C.PromptEmbed, **_same(step, "table", "scale", "streams"), **fields)
        self._embed = step

    def draft_input(self, step: Step) -> None:
        """The projection after it overwrites the model's residual, which nothing needs any more."""
        streams, width = step["streams"], step["width"]
        self.frames.append({})
        embedding, self._input = self._new(4 * width), self._new(4 * streams * width)
        self.embed(self._embed, out=embedding, ahead=1, **_same(step, "seen", "common", "vocabulary"))
        alike = {"x": embedding, "x_streams": 1, "weight_streams": 1}
        self._normalise(self._input, step["embedding_norm"], step["eps"], streams, out_pitch=2 * width, **alike)
        self._normalise(self._input + 2 * width, step["residual_norm"], step["eps"], streams, out_pitch=2 * width)

    def norm(self, step: Step) -> None:
        self.frames.append({})
        self._normalise(self._x, step["weight"], step["eps"], 1)
        self._input = self._x

    def mix(self, step: Step) -> None:
        streams, width = step["streams"], step["width"]
        self.frames.append({})
        normed, low = self._new(2 * streams * width), self._new(2 * step["rank"])
        self._normalise(normed, step["norm"], step["eps"], streams)
        splits, names = streams if width % 256 == 0 else 1, (name for name in ("down", "inject") if step[name])
        fields = {name: self._multiply(f"mix {name}", step[name], normed, True, splits=splits) for name in names}
        fields |= _same(step, "streams", "width", "rank")
        self._step("mix_low", C.PromptMix, low=low, gates=self._gates, splits=splits, **fields)
        logits = self._multiply("mix up", step["up"], low)
        self._step("mix_mean", C.PromptMix, normed=normed, logits=logits, x=self._x, **fields)
        self.frames.append({})
        self._input = self._x

    def project(self, step: Step) -> None:
        matrix = step["matrix"][0]
        if step["streams"]:
            self._steps.append(self._add(step, y=self._multiply("output", matrix, self._y, floats=True)))
            self._mixing = list(self._steps)
        elif step.label == "input":
            self._step(
                "product",
                C.Product,
                "input",
                matrix=matrix,
                x=self._input,
                float_out=1,
                splits=1,
                repeats=step["repeats"],
            )
        else:
            self._products = dict(zip(step["out"], step["matrix"], strict=True))

    def delta_net(self, step: Step) -> None:
        values = step["value_heads"] * step["value_size"]
        channels = 2 * step["key_heads"] * step["key_size"] + values
        inputs = self._projected(step, "qkv", "z") | self._projected(step, "beta", "alpha", floats=True)
        self._y = self._new(2 * values)
        chunk_bytes = {
            "keys": step["key_heads"] * ceil_div(step["key_size"], 32) * sizeof(abi.DeltaKeys),
            "chunks": step["value_heads"] * sizeof(abi.DeltaChunk),
            "values": 2 * values * abi.DELTA_ROWS,
        }
        working = {name: self._new(size // abi.DELTA_ROWS, fixed_bytes=size) for name, size in chunk_bytes.items()}
        fields = {"step": step, "out": self._y, **inputs, **working, **_shapes(step, C.PromptDeltaNet)}
        self._step("delta_net", C.PromptDeltaNet, **fields)
        self._keep(step, inputs["qkv"], "ring", channels, step["taps"] - 1)

    def attention(self, step: Step) -> None:
        inputs = self._projected(step, "k", "v", "index_k", *("q", "index_q") * bool(step["q"]))
        self._y = self._new(2 * step["heads"] * step["head_size"])
        fields = {"step": step, "out": self._y, **inputs, **_shapes(step, C.PromptAttention)}
        self._step("prepare", C.PromptAttention, **fields)
        if step["index_heads"]:
            self._keep(step, inputs["index_k"], "index_ring", step["index_size"], step["index_ratio"] - 1)
        if step["index_heads"] and step["q"]:
            row_bytes = 4 * round_up(step["pages"] * abi.PAGE_TOKENS // step["index_ratio"], 8)
            self.score_rows = min(self.score_rows, max(128, _SCORES_BYTES // row_bytes // 128 * 128))
            fields["scores"] = self._new(0, fixed_bytes=self.score_rows * row_bytes)
            fields["selected"] = self._new(4 * step["index_budget"])
            self._step("index", C.PromptAttention, **fields)
        if step["q"] and step["far_kv"]:  # each row reads thousands of records, so they cross the link beforehand
            part_bytes = abi.PAGE_TOKENS * step["kv_heads"]
            part_bytes *= kv_pair_bytes(step["key_type"], step["value_type"], step["head_size"])
            near = self._new(0, fixed_bytes=(self._limits.pool_pages - self._limits.near_pages) * part_bytes)
            self._step("far_pages", C.FarPages, step=step, to=near, part_bytes=part_bytes, pages=step["pages"])
            fields["step"] = step.with_fields(far_kv=near, far_bytes=part_bytes)
        if step["q"]:
            self._step("attend", C.PromptAttention, **fields)

    def ngram_rows(self, step: Step) -> None:
        self.frames.append({})
        rows, self._input = self._in_ram(4 * NGRAM_ROWS * step["width"]), self._new(2 * step["width"])
        fields = {"step": step.with_fields(host_out=rows)}
        self._ngram_rows = Step("prompt_ngram_rows", C.PromptNgramRows, fields)
        self._step("from_host", C.HostRows, x=self._input, host_x=rows, width=step["width"], used=1)

    def ngram_mix(self, step: Step) -> None:
        wide, inputs = step["streams"] * step["width"], self._projected(step, "key", "value")
        normed = self._new(2 * wide)
        self._step("ngram_mix", C.PromptNgramMix, step=step, normed=normed, **inputs, **_shapes(step, C.PromptNgramMix))
        self._keep(step, normed, "ring", wide, (step["taps"] - 1) * step["dilation"])
        self.end_layer()

    def combine(self, step: Step) -> None:
        """With the route and experts steps before it, which have the same fields."""
        used, width, gate, up = step["used"], step["width"], step["gate"], step["up"]
        weights, order, picked = self._new(4 * used), self._new(4 * used), self._new(2 * used * width)
        tiles = self._new(used, fixed_bytes=(2 + step["experts"]) * sizeof(abi.Tile))
        self._step(
            "route", C.PromptRoute, **self._projected(step, "logits", floats=True), weights=weights, order=order,
            tiles=tiles, picks=self._new(4 * used), host_picks=self.exchange.picks.at(),
            **_same(step, "experts", "used"),
        )  # fmt: skip
        shared, routing_end = {}, len(self._steps)
        if step["shared_ff"]:
            hidden = self._multiply(
                "shared up", self._products[step["shared_x"]], self._x, up=self._products[step["shared_up"]]
            )
            shared["y"] = self._multiply("shared down", step["shared_down"], hidden, floats=True)
            (shared["y_gate"],) = self._projected(step, "shared_gate", floats=True).values()
        hidden = self._new(2 * used * gate.rows)
        alike = {"tiles": tiles, "order": order, "places": self._places, "splits": 1, **_same(step, "arena", "used")}
        up_and_down = [
            Step("product", C.Product, alike | {"matrix": gate, "up": up, "x": self._x, "out": hidden}, "experts up"),
            Step(
                "product",
                C.Product,
                alike
                | {"matrix": step["down"], "x": hidden, "out": picked, "slot_offset": gate.size_bytes + up.size_bytes},
                "experts down",
            ),
        ]
        places = {"places": self._places, "experts": step["experts"]}
        first, second = (
            [Step("set_places", C.SetPlaces, places | {"host_places": self.exchange.places.at(at)}), *up_and_down]
            for at in (0, 4 * step["experts"])
        )
        rows = {"host_list": self.exchange.pool_picks.at(), "width": width}
        experts = PrefillExperts(
            layer=step["ticket"] - 1,
            products=([*self._steps[routing_end:], *first], second),
            to_host=Step("to_host", C.HostRows, rows | {"x": self._x, "host_x": self._pool_x, "used": used}),
            on_pool=attrs.evolve(step, name="experts").with_fields(
                used=1, host_x=self._pool_x, host_out=self._pool_out, host_jobs=self.exchange.pool_jobs.at()
            ),
            from_host=Step("from_host", C.HostRows, rows | {"x": picked, "host_x": self._pool_out, "used": 1}),
            add=self._add(step, picked=picked, weights=weights, used=used, **shared),
        )
        del self._steps[routing_end:]
        self.end_layer(experts)

    def sample(self, step: Step) -> None:
        """A window reads the prompt's last token, so a pass needs no head."""
        self._steps = []


def _same(step: Step, *names: str) -> dict[str, Any]:
    return {name: step[name] for name in names}


def _shapes(step: Step, struct: Any) -> dict[str, int]:
    return {name.lower(): n for name, n in step.shapes().items() if hasattr(struct, name.lower())}


def derive_prefill_program(program: Program) -> PrefillProgram:
    deriver = _Deriver(program)
    for step in program.steps:
        if step.name not in ("route", "experts", "draft_window"):
            getattr(deriver, step.name)(step)
    deriver.end_layer()
    deriver.layers[-1] = attrs.evolve(deriver.layers[-1], routing=[], experts=None)  # only the head would read those
    return PrefillProgram(
        deriver.layers, deriver.exchange, deriver.shared, deriver.kept, deriver.frames, deriver.score_rows,
        4 * program.shape.streams * program.shape.width,
    )  # fmt: skip
