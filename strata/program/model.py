"""What a model's operations share while an architecture builds them."""

from ctypes import sizeof

import attrs
import numpy as np

from strata.kernels import abi
from strata.kernels.launch.base import VECTOR_BYTES
from strata.kernels.sizes import round_up
from strata.kernels.steps import Buffer, Kind, Matrix, Pointer
from strata.program.program import CACHES, ExpertLayer, ExpertMatrices, Limits, Shape
from strata.program.weights import Weights

_WIDTH_UNIT = 32  # Activations are quantised in groups of this many.
_MAX_WIDTH = 8192
_MAX_USED = 32  # A row's picks lie across the lanes of one warp.


@attrs.define
class RecordLayout:
    """What the layers of one stage, or of the whole model, keep in a record of each cache."""

    record_bytes: dict[Kind, int] = attrs.Factory(lambda: {cache.kind: 0 for cache in CACHES})
    layer_states: list[range] = attrs.Factory(list)


class Model:
    """A model's sizes, and the layout of its caches. The architecture's `forward` owns it.

    Each operation reserves its parts of the caches as it is built, so the size of a record is known before any step is
    recorded. Each stage has records of its own, and the whole model's record is those one after another.
    """

    def __init__(
        self, weights: Weights, shape: Shape, limits: Limits, *, eps: float, residual_scale: float = 1.0
    ) -> None:
        weights.require(
            shape.width % _WIDTH_UNIT == 0 and shape.width <= _MAX_WIDTH,
            f"an embedding length of {_WIDTH_UNIT}, {2 * _WIDTH_UNIT}, ... {_MAX_WIDTH}",
        )
        weights.require(
            shape.used <= min(_MAX_USED, shape.experts), f"at most {_MAX_USED} experts used, and no more than there are"
        )
        self.weights = weights
        self.shape = shape
        self.limits = limits
        self.eps = eps  # of every RMS norm
        self.residual_scale = residual_scale  # multiplies whatever a layer adds to the residual

        self.caches = {cache.kind: Buffer(cache.kind, 0) for cache in CACHES}
        self.whole_layout = RecordLayout()
        self.stage_layouts = [RecordLayout() for _ in range(1 + len(limits.split))]
        self.layer_ends: list[dict[Kind, int]] = []  # where each layer's parts end in the whole model's records
        self._stage = 0  # of the layer that is being built
        self.carried_bytes = 0
        self.expert_layers: list[ExpertLayer] = []

        # Without a vision tower every row is text, for which M-RoPE is plain RoPE.
        self.pictures: Pointer | None = None  # each slot's Pictures
        self.height_pairs = self.width_pairs = 0  # M-RoPE's sections
        if weights.tower:
            sections = weights.counts("rope.dimension_sections")
            weights.require(len(sections) >= 3 and min(sections) >= 0, "three rope.dimension_sections")
            _, self.height_pairs, self.width_pairs, *_ = sections
            table_bytes = limits.slots * sizeof(abi.Pictures)
            self.pictures = weights.constant(table_bytes, lambda: np.zeros(table_bytes, np.uint8))

    def reserve(self, kind: Kind, size_bytes: int) -> Pointer:
        """Adds a part to every record of a cache, and returns the place of that part in the first record."""
        own_layout = self.stage_layouts[self._stage]
        part = self.caches[kind].at(own_layout.record_bytes[kind])
        for layout in (own_layout, self.whole_layout):
            layout.record_bytes[kind] += round_up(size_bytes, abi.SLOT_UNIT)
        return part

    def carry(self, size_bytes: int) -> int:
        """Adds a part to what each row carries from layer to layer (kernels/common/rows.h), and returns its offset."""
        offset = self.carried_bytes
        self.carried_bytes += round_up(size_bytes, VECTOR_BYTES)
        return offset

    def end_layer(self) -> None:
        """Notes that the state reserved since the last call is one layer's. A prefill pass saves it layer by layer."""
        for layout in (self.stage_layouts[self._stage], self.whole_layout):
            start = layout.layer_states[-1].stop if layout.layer_states else 0
            layout.layer_states.append(range(start, layout.record_bytes[Kind.STATE]))
        self._stage = self.limits.stage_of(len(self.expert_layers))

    def record_starts(self, stage: int) -> dict[Kind, int]:
        """Returns where a stage's records lie within the whole model's."""
        return {kind: sum(layout.record_bytes[kind] for layout in self.stage_layouts[:stage]) for kind in self.caches}

    def add_experts(self, router: Matrix, matrices: ExpertMatrices, bias: Pointer | None) -> int:
        """Enters the next layer's experts, and returns that layer's number."""
        layer = ExpertLayer(router, matrices, bias)
        self.expert_layers.append(attrs.evolve(layer, slot_class=self._slot_class_for(layer)))
        self.layer_ends.append(dict(self.whole_layout.record_bytes))
        return len(self.expert_layers) - 1

    def _slot_class_for(self, layer: ExpertLayer) -> int:
        """A stage's layers with experts of one size share their slots, but the draft layer always has its own."""
        is_draft_layer = len(self.expert_layers) == self.shape.layers
        if not self.limits.cache_per_layer and not is_draft_layer:
            slot_bytes = layer.slot_bytes
            for number, other in enumerate(self.expert_layers):
                if other.slot_bytes == slot_bytes and self.limits.stage_of(number) == self._stage:
                    return other.slot_class
        return len({other.slot_class for other in self.expert_layers})
