"""A model's prefill pass as steps (prompt.h), and the recorder that collects them from the operations.

A pass goes through the model layer by layer, with all its rows. Within a layer, it takes the rows in chunks.
"""

from collections.abc import Sequence
from ctypes import sizeof

import attrs

from strata.kernels import abi
from strata.kernels.devices.base import Card
from strata.kernels.launch.base import PrefillStep
from strata.kernels.ops.ngrams import NgramRows
from strata.kernels.ops.product import Product, QuantiseRows, has_int8_product, multiplies_in_int8, quantised_row_bytes
from strata.kernels.sizes import HALF_BYTES, MIB, WORD_BYTES, round_up
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer, Step
from strata.program.program import Program

MOST_CHUNK_ROWS = 8192
ROW_UNIT = abi.SLOT_UNIT  # Working buffers have room for a multiple of it, so their offsets are linear in the rows.
_HAND_OVER_BYTES = 32 * MIB  # holds two pieces of the residual on its way to the next card, each enough to fill PCIe
_OVERREAD_BYTES = 32  # Kernels may read this far past the end of a buffer.

# Working buffers, each with its bytes for a row. A buffer's own size is what it needs besides.
_RowBytes = dict[Buffer, int]


@attrs.frozen(kw_only=True)
class PrefillExperts:
    """The steps that compute one layer's experts for a chunk, after its routing."""

    layer: int
    cached_products: list[PrefillStep]  # for the shared expert, and the experts that the expert cache has
    staged_products: list[PrefillStep]  # for the experts that were copied to the GPU for this pass
    all_products: list[PrefillStep]  # both of those in one round of launches, for when the copies are complete
    to_host: PrefillStep  # sends the inputs of the CPU pool's picks
    on_pool: Step
    from_host: PrefillStep  # fetches the CPU pool's results
    add: PrefillStep


@attrs.frozen(kw_only=True)
class PrefillNgrams:
    """What the host does for the n-gram layer before its steps run."""

    look_up: NgramRows  # the window's step, which says where a token's rows are in the table
    rows: Buffer  # in page-locked RAM, for the rows of one span


@attrs.frozen(kw_only=True)
class Tail:
    """The rows that a layer has to run before a position, if the state there is all that is wanted of it.

    A layer that looks back through a sliding window alone, like all layers above it, needs only the last rows.
    """

    output_rows: int  # These go through the whole layer.
    stored_rows: int | None  # These include the former, and leave something in the caches. None stands for all rows.
    storing: list[PrefillStep]  # the part of the layer's mixing that writes the caches


@attrs.frozen(kw_only=True)
class PrefillLayer:
    """One layer of a pass. The n-grams count as a layer, which has no routing and no experts."""

    ngrams: PrefillNgrams | None
    mixing: list[PrefillStep]  # These look at earlier rows, and leave their result only in the residual.
    routing: list[PrefillStep]  # the rest, up to the choice of experts
    experts: PrefillExperts | None
    state: range  # the layer's bytes of a slot's state
    tail: Tail | None  # None if every row goes through the layer


@attrs.frozen(kw_only=True)
class PrefillExchange:
    """The buffers in page-locked RAM through which the host and a pass talk."""

    places: Buffer  # a table of the cached experts' places, and then one of the staged experts'
    picks: Buffer  # the expert of each pick of a chunk
    pool_picks: Buffer  # the picks that the CPU pool computes
    pool_jobs: Buffer
    hand_over: Buffer  # for the residual on its way to the next stage; it is empty in the last


@attrs.frozen(kw_only=True)
class PrefillProgram:
    """Everything that one stage does in a prefill pass. It is plain data, which the blueprint holds."""

    layers: list[PrefillLayer]
    operations: list[list[PrefillStep]]  # the steps that each of the program's operations has added
    exchange: PrefillExchange
    shared: list[Buffer]  # all its buffers in page-locked RAM
    lasting: _RowBytes  # the working buffers that last for the whole of a layer
    overlays: list[_RowBytes]  # groups of working buffers, which take turns with the same bytes
    residual_row_bytes: int
    carried: Buffer  # It follows the working buffers, and has `carried_row_bytes` for each row of the whole pass.
    carried_row_bytes: int

    @property
    def ngrams(self) -> PrefillNgrams | None:
        return next((layer.ngrams for layer in self.layers if layer.ngrams), None)

    def lay_out(self, rows: int) -> tuple[dict[Buffer, int], int]:
        """Returns the offsets of the working buffers for chunks of up to `rows`, and the offset at which they end.

        Over the multiples of ROW_UNIT, each buffer's offset is linear in the rows, as PackedArguments needs. The end is
        not, since another overlay may be the largest for more rows.
        """
        offsets: dict[Buffer, int] = {}

        def place(buffers: _RowBytes, offset: int) -> int:
            for buffer, row_bytes in buffers.items():
                offsets[buffer] = offset
                offset += round_up(buffer.size_bytes + rows * row_bytes + _OVERREAD_BYTES, abi.SLOT_UNIT)
            return offset

        lasting_end = place(self.lasting, 0)
        return offsets, max(place(overlay, lasting_end) for overlay in self.overlays)

    def device_steps(self) -> list[PrefillStep]:
        """Returns every step that runs on the GPU, once."""
        steps = []
        for layer in self.layers:
            steps += [*layer.mixing, *layer.routing]
            if experts := layer.experts:
                steps += [*experts.cached_products, *experts.staged_products, *experts.all_products]
                steps += [experts.to_host, experts.from_host, experts.add]
        return list(dict.fromkeys(steps))


class PrefillRecorder:
    """Hands the operations their working buffers, and sorts their steps into layers. `record_prefill` owns it."""

    def __init__(self, program: Program, *, in_int8: bool) -> None:
        shape = self._shape = program.shape
        self._in_int8 = in_int8
        self._quantised: dict[Pointer, Pointer] = {}  # the current overlay's quantised copies of inputs
        self._layer_states = program.layer_states
        self._has_head = program.has_head
        self._layers: list[PrefillLayer] = []
        self._mixing: list[PrefillStep] = []
        self._tail: Tail | None = None
        self._carried_row_bytes = program.carried_bytes
        self.carried = Buffer(Kind.SCRATCH, 0).at()  # as in a window
        self._steps: list[PrefillStep] = []
        self._operations: list[list[PrefillStep]] = []
        self._shared: list[Buffer] = []
        self.history = program.history.at()
        self.most_chunk_rows = min(MOST_CHUNK_ROWS, round_up(program.limits.context, ROW_UNIT))

        # The first buffers belong to no overlay.
        self._lasting: _RowBytes = {}
        self._lasting_by_name: dict[str, Buffer] = {}
        self._overlays = [self._lasting]
        self.x = self.bytes_per_row(HALF_BYTES * shape.width)  # the input of the current operation
        self.gates = self.bytes_per_row(WORD_BYTES * shape.streams)
        self.places = self.fixed(WORD_BYTES * shape.experts)
        self._overlays = [{}]

        chunk_picks = self.most_chunk_rows * shape.used
        pool_picks = min(abi.MOST_POOL_PICKS, chunk_picks)
        self.exchange = PrefillExchange(
            places=self.in_ram(2 * WORD_BYTES * shape.experts).buffer,
            picks=self.in_ram(WORD_BYTES * chunk_picks).buffer,
            pool_picks=self.in_ram(WORD_BYTES * pool_picks).buffer,
            pool_jobs=self.in_ram((shape.experts + 1) * sizeof(abi.Job)).buffer,  # An empty job ends the list.
            hand_over=self.in_ram(0 if program.has_head else _HAND_OVER_BYTES).buffer,
        )
        self.pool_x = self.in_ram(WORD_BYTES * pool_picks * shape.width)
        self.pool_out = self.in_ram(WORD_BYTES * pool_picks * shape.width)

    # Buffers

    def begin_overlay(self) -> None:
        """Declares that no later step needs the working buffers made so far, so that new ones may take their bytes."""
        self._overlays.append({})
        self._quantised.clear()

    def bytes_per_row(self, row_bytes: int, *, extra_bytes: int = 0) -> Pointer:
        """Returns a new working buffer that grows with the rows of a chunk."""
        buffer = Buffer(Kind.SCRATCH, extra_bytes)
        self._overlays[-1][buffer] = row_bytes
        return buffer.at()

    def lasting(self, name: str, row_bytes: int) -> Pointer:
        """Returns a working buffer that belongs to no overlay, as `x` does. Each name has one, which layers share."""
        buffer = self._lasting_by_name.setdefault(name, Buffer(Kind.SCRATCH, 0))
        self._lasting[buffer] = row_bytes
        return buffer.at()

    def fixed(self, size_bytes: int) -> Pointer:
        """Returns a new working buffer whose size does not depend on the rows."""
        return self.bytes_per_row(0, extra_bytes=size_bytes)

    def in_ram(self, size_bytes: int) -> Pointer:
        """Returns a new buffer in page-locked RAM."""
        buffer = Buffer(Kind.SHARED, size_bytes)
        self._shared.append(buffer)
        return buffer.at()

    # Steps

    def begin_operation(self) -> None:
        self._operations.append([])

    def add(self, step: PrefillStep) -> None:
        self._steps.append(step)
        self._operations[-1].append(step)

    def multiply(self, label: str, matrix: Matrix, x: Pointer, *, floats: bool = False, splits: int = 1) -> Pointer:
        """Adds a Product, and returns the new buffer of its results. They are fp16 unless `floats` is set."""
        value_bytes = WORD_BYTES if floats else HALF_BYTES
        out = self.bytes_per_row(value_bytes * matrix.rows * splits)
        product = Product(label=label, matrix=matrix, x=x, out=out, float_out=floats, splits=splits, repeats=1)
        self.add_product(product)
        return out

    def multiply_groups(self, label: str, matrix: Matrix, x: Pointer, groups: int) -> Pointer:
        """Does for a span what ProjectGroups does for a window, and returns the new buffer of fp16 results."""
        out = self.bytes_per_row(HALF_BYTES * matrix.rows)
        side_by_side = attrs.evolve(matrix, rows=matrix.rows // groups, columns=matrix.columns * groups)
        self.add_product(
            Product(label=label, matrix=side_by_side, x=x, out=out, splits=groups, repeats=1, is_grouped=True)
        )
        return out

    def multiply_pair(
        self, label: str, first: Matrix, second: Matrix, x: Pointer, *, splits: int = 1
    ) -> tuple[Pointer, Pointer]:
        """Does what `multiply` does with `floats`, for two matrices of so few rows that reading x bounds the speed."""
        if first.format != second.format:
            first_out = self.multiply(label, first, x, floats=True, splits=splits)
            return first_out, self.multiply(label, second, x, floats=True, splits=splits)
        out = self.bytes_per_row(WORD_BYTES * first.rows * splits)
        second_out = self.bytes_per_row(WORD_BYTES * second.rows * splits)
        product = Product(label=label, matrix=first, x=x, out=out, float_out=True, splits=splits, repeats=1)
        self.add_product(attrs.evolve(product, up=second, second_out=second_out))
        return out, second_out

    def add_product(self, product: Product) -> None:
        """Adds a Product of fp16 inputs. If it is to run in int8, they are quantised first, once in an overlay."""
        matrices = [product.matrix, product.up or product.matrix]
        if not self._in_int8 or not all(has_int8_product(matrix.format) for matrix in matrices):
            self.add(product)
            return
        assert product.x
        if product.x not in self._quantised:
            width = product.matrix.columns
            quantise = QuantiseRows(x=product.x, width=width)
            if product.used and not product.up:  # The inputs are in the order by expert.
                quantise = attrs.evolve(
                    quantise, tiles=product.tiles, places=product.places, used=product.used, experts=product.experts
                )
            self._quantised[product.x] = self.bytes_per_row((quantise.used or 1) * quantised_row_bytes(width))
            self.add(attrs.evolve(quantise, out=self._quantised[product.x]))
        self.add(attrs.evolve(product, x=self._quantised[product.x], in_int8=True))

    def take_steps(self) -> list[PrefillStep]:
        """Returns the steps that were added since the last call."""
        steps, self._steps = self._steps, []
        return steps

    # Layers

    def end_mixing(self) -> None:
        """Makes the steps so far part of the current layer's `mixing`."""
        self._mixing += self.take_steps()

    def limit_to_tail(self, *, output_rows: int, stored_rows: int | None) -> None:
        """Gives the current layer a Tail. Its steps so far must be all that write the caches."""
        self._tail = Tail(output_rows=output_rows, stored_rows=stored_rows, storing=[*self._mixing, *self._steps])

    def end_layer(
        self,
        *,
        ngrams: PrefillNgrams | None = None,
        routing: Sequence[PrefillStep] = (),
        experts: PrefillExperts | None = None,
    ) -> None:
        """Ends the current layer, which has these parts beside its mixing."""
        state = self._layer_states[len(self._layers)]
        layer = PrefillLayer(
            ngrams=ngrams, mixing=self._mixing, routing=list(routing), experts=experts, state=state, tail=self._tail
        )
        self._layers.append(layer)
        self._mixing = []
        self._tail = None

    def finish(self) -> PrefillProgram:
        if self._mixing:  # The draft layer ends with its attention.
            self.end_layer()
        *layers, last = self._layers
        if self._has_head:
            last = attrs.evolve(last, routing=[], experts=None)  # Only the head would read their results.
        return PrefillProgram(
            layers=[*layers, last],
            operations=self._operations,
            exchange=self.exchange,
            shared=self._shared,
            lasting=self._lasting,
            overlays=self._overlays,
            residual_row_bytes=WORD_BYTES * self._shape.streams * self._shape.width,
            carried=self.carried.buffer,
            carried_row_bytes=self._carried_row_bytes,
        )


def record_prefill(program: Program, card: Card) -> PrefillProgram:
    """Returns the prefill pass for this card that leaves the caches as this stage's windows would."""
    recorder = PrefillRecorder(program, in_int8=multiplies_in_int8(card))
    for prefill in program.prefills:
        recorder.begin_operation()
        prefill(recorder)
    return recorder.finish()
