"""A mixture of experts. Each row takes the experts that its router ranks best, and adds their weighted results."""

import math
from ctypes import sizeof

import attrs

from strata.kernels import abi
from strata.kernels.launch.base import VECTOR_BYTES
from strata.kernels.ops.moe import ExactExperts, PackRows, PromptRoute, Route, RunExperts, SetPlaces
from strata.kernels.ops.product import Product
from strata.kernels.ops.rows import FromHost, PromptAdd, ToHost
from strata.kernels.sizes import HALF_BYTES, MIB, WORD_BYTES, ceil_div, round_up
from strata.kernels.steps import Kind, Matrix, Pointer
from strata.program.model import Model
from strata.program.ops.base import Branch, BranchInput, Operation
from strata.program.prefill import PrefillExperts, PrefillRecorder
from strata.program.program import LANDINGS_AT, LANDINGS_WORDS, ExpertMatrices
from strata.program.recorder import DecodeRecorder, PrefetchBuffers

_STAGING_BYTES = 32 * MIB  # holds one layer's fetches in a window; any further misses go to the CPU pool


@attrs.frozen(kw_only=True)
class SharedExpert:
    """An expert that every row uses. It is dense weights, so it is always on the GPU."""

    gate: Matrix
    up: Matrix
    down: Matrix
    weight: Matrix | None  # one row, which gives the logit of its share; without it, the share is 1
    limit: float = math.inf  # as for the routed experts


@attrs.frozen(kw_only=True)
class RouterBias:
    """What a biased router has in place of a softmax. steps.h has the formula, at Moe."""

    values: Pointer
    picks_scale: float  # the sum of a row's weights


def _add_shared_products(recorder: PrefillRecorder, shared: SharedExpert, x: Pointer) -> Pointer:
    """Adds the shared expert's two products to a pass, and returns the buffer of its result."""
    hidden = recorder.bytes_per_row(HALF_BYTES * shared.gate.rows)
    up = Product(
        label="shared up",
        matrix=shared.gate,
        up=shared.up,
        x=x,
        out=hidden,
        repeats=1,
        is_clamped=shared.limit < math.inf,
        limit=shared.limit,
    )
    recorder.add_product(up)
    return recorder.multiply("shared down", shared.down, hidden, floats=True)


class MoeOp(Operation[RunExperts]):
    """One layer's router and experts. It ends that layer."""

    ends_layer = True

    def __init__(
        self,
        model: Model,
        source: BranchInput,
        *,
        router: Matrix,
        experts: ExpertMatrices,
        shared: SharedExpert | None = None,
        bias: RouterBias | None = None,
        limit: float = math.inf,
    ) -> None:
        """The routed experts' gate and up are clamped to `limit`."""
        self._model = model
        self._source = source
        self._router = router
        self._experts = experts
        self._shared = shared
        self._bias = bias
        self._limit = limit
        self._layer = model.add_experts(router, experts, bias.values if bias else None)
        model.end_layer()

    def decode(self, recorder: DecodeRecorder) -> RunExperts:
        branch = self._source.decode(recorder)
        logits = recorder.words_per_row("router", self._router.rows)
        route = self._route(recorder, branch, logits)
        if shared := self._shared:
            gate = recorder.words_per_row("gate", shared.gate.rows)
            up = recorder.words_per_row("up", shared.up.rows)
            projections = {logits: self._router, gate: shared.gate, up: shared.up}
            share = None
            if shared.weight:
                share = recorder.words_per_row("share", shared.weight.rows)
                projections[share] = shared.weight
            recorder.project("router/gate/up", branch.x, projections)
            route = attrs.evolve(
                route,
                shared_x=gate,
                shared_up=up,
                shared_gate=share,
                shared_down=shared.down,
                shared=recorder.words_per_row("shared", shared.down.rows),
                shared_ff=shared.up.rows,
                shared_limit=shared.limit,
                is_clamped=route.is_clamped or shared.limit < math.inf,
                shared_is_ungated=share is None,
            )
        else:
            recorder.project("router", branch.x, {logits: self._router})

        if recorder.prefetch and not recorder.is_drafting:
            route = self._with_prefetching(route, recorder, recorder.prefetch)
        recorder.add(route)
        return recorder.add(route.as_step(RunExperts), ticket=route.ticket)

    def _route(self, recorder: DecodeRecorder, branch: Branch, logits: Pointer) -> Route:
        """Returns the route step without a shared expert. The step after it takes the same arguments."""
        model = self._model
        shape = model.shape
        limits = model.limits
        gate, up, down = self._experts
        layer = model.expert_layers[self._layer]
        slot_bytes = layer.slot_bytes
        staging_bytes = min(_STAGING_BYTES, abi.MAX_FETCHES * slot_bytes)
        # All of one row's picks may be fetched. Layers share a buffer of one size.
        least_bytes = shape.used * max(other.slot_bytes for other in model.expert_layers)
        staging_bytes = max(staging_bytes, least_bytes)
        job_words = (shape.used + 1) * sizeof(abi.Job) // WORD_BYTES  # An empty job ends the list.

        # Each depth of the draft chain has a trace of its own, with only the draft layer in it.
        traced_layers = 1 if recorder.is_drafting else shape.layers
        layer_in_trace = 0 if recorder.is_drafting else self._layer
        # With --route-resident, the best three fifths of a row's picks stand, and the others may be replaced.
        substitute_from = ceil_div(3 * shape.used, 5) if limits.route_resident else 0

        return Route(
            window=recorder.window,
            x=branch.x,
            logits=logits,
            gates=branch.gates,
            gate=gate.first,
            up=up.first,
            down=down.first,
            gate_stride=gate.stride_bytes,
            up_stride=up.stride_bytes,
            down_stride=down.stride_bytes,
            arena=recorder.arena,
            staging=recorder.reused("staging", staging_bytes),
            host_copies=layer.copies.at(),
            table=recorder.placement + WORD_BYTES * (shape.table_at + self._layer * shape.experts),
            pcie_share=recorder.placement + WORD_BYTES * recorder.stage,
            landings=recorder.placement + WORD_BYTES * (LANDINGS_AT + layer.slot_class * LANDINGS_WORDS),
            picks=recorder.picks + layer_in_trace * shape.used * sizeof(abi.Pick),
            jobs=recorder.words_per_row("jobs", job_words),
            host_jobs=recorder.words_per_row("host_jobs", job_words, Kind.SHARED),
            plan=recorder.reused("plan", sizeof(abi.Plan)),
            packed_x=recorder.words_per_row("packed_x", shape.width // 2),
            hidden=recorder.words_per_row("hidden", shape.used * 2 * gate.first.rows),
            out=recorder.words_per_row("out", shape.used * shape.width),
            host_x=recorder.words_per_row("host_x", shape.width, Kind.SHARED),
            host_out=recorder.words_per_row("host_out", shape.used * shape.width, Kind.SHARED),
            residual=recorder.residual,
            handovers=recorder.handovers,
            mailbox=recorder.mailbox,
            scale=model.residual_scale,
            margin=limits.route_resident,
            ticket=recorder.new_ticket(),
            most_fetches=min(staging_bytes // slot_bytes, abi.MAX_FETCHES),
            experts=self._router.rows,
            used=shape.used,
            width=shape.width,
            layers=traced_layers,
            streams=shape.streams,
            substitute_from=substitute_from,
            skip_from=limits.route_tail_skip,
            bias=layer.bias,
            picks_scale=self._bias.picks_scale if self._bias else 1.0,
            is_biased=self._bias is not None,
            limit=self._limit,
            is_clamped=self._limit < math.inf,
        )

    def _with_prefetching(self, route: Route, recorder: DecodeRecorder, prefetch: PrefetchBuffers) -> Route:
        """Returns the step with what it needs to use its own prefetched experts, and to guess the next layer's."""
        shape = self._model.shape
        route = attrs.evolve(
            route,
            layer=self._layer,
            prefetch_signals=prefetch.signals,
            guesses=prefetch.guesses,
            prefetch_blocks=self._model.limits.prefetch_blocks,
        )
        if self._layer + 1 in (*self._model.limits.split, shape.layers):  # The prefetcher ends with its stage.
            return route
        following = self._model.expert_layers[self._layer + 1]
        return attrs.evolve(
            route,
            next_prefetched=prefetch.experts[self._layer % len(prefetch.experts)],
            next_router=following.router,
            next_bias=following.bias,
            next_logits=recorder.words_per_row("next router", shape.experts),
            next_table=recorder.placement + WORD_BYTES * (shape.table_at + (self._layer + 1) * shape.experts),
            next_copies=following.copies.at(),
            next_weights=tuple(experts.first.data for experts in following.matrices),
            next_strides=tuple(experts.stride_bytes for experts in following.matrices),
            next_bytes=tuple(experts.first.size_bytes for experts in following.matrices),
        )

    def prefill(self, recorder: PrefillRecorder, decoded: RunExperts) -> None:
        used = decoded.used
        width = decoded.width
        branch = self._source.prefill(recorder)
        weights = recorder.bytes_per_row(WORD_BYTES * used)
        order = recorder.bytes_per_row(WORD_BYTES * used)
        picked = recorder.bytes_per_row(HALF_BYTES * used * width)  # each pick's result
        # A byte for each pick is enough for the full tiles. Each expert may add a partial one, and tile 0 is a count.
        tiles = recorder.bytes_per_row(used, extra_bytes=(decoded.experts + 2) * sizeof(abi.Tile))
        route = PromptRoute(
            logits=recorder.multiply("logits", self._router, branch.x, floats=True),
            weights=weights,
            picks=recorder.bytes_per_row(WORD_BYTES * used),
            host_picks=recorder.exchange.picks.at(),
            order=order,
            tiles=tiles,
            by_expert=recorder.fixed(decoded.experts * sizeof(abi.Tile)),
            experts=decoded.experts,
            used=used,
            bias=decoded.bias,
            picks_scale=decoded.picks_scale,
            is_biased=decoded.is_biased,
        )
        recorder.add(route)
        routing = recorder.take_steps()

        # The shared expert comes after the routing, so the GPU works on it while the host reads the picks.
        add = PromptAdd(
            gates=branch.gates,
            mixing=branch.mixing,
            weights=weights,
            picked=picked,
            scale=decoded.scale,
            streams=decoded.streams,
            width=width,
            used=used,
        )
        if shared := self._shared:
            add = attrs.evolve(add, y=_add_shared_products(recorder, shared, branch.x))
            if shared.weight:
                add = attrs.evolve(add, y_gate=recorder.multiply("shared_gate", shared.weight, branch.x, floats=True))
        shared_products = recorder.take_steps()

        # A quantised value takes a byte, and each 32 of them have 8 bytes of scale and sums.
        packed_x = recorder.bytes_per_row(round_up(round_up(width, 32) * 5 // 4, VECTOR_BYTES))
        pack = PackRows(x=branch.x, packed_x=packed_x, width=width)
        exact = self._exact_experts(recorder, decoded, route, pack, out=picked)
        self._add_expert_products(recorder, decoded, route, x=branch.x, out=picked)
        products = [*recorder.take_steps(), exact]
        cached_places = SetPlaces(
            host_places=recorder.exchange.places.at(),
            places=recorder.places,
            by_expert=route.by_expert,
            jobs=exact.jobs,
            experts=decoded.experts,
        )
        staged_places = attrs.evolve(
            cached_places, host_places=recorder.exchange.places.at(WORD_BYTES * decoded.experts)
        )
        all_places = attrs.evolve(cached_places, more_host_places=staged_places.host_places)
        pool_picks = recorder.exchange.pool_picks.at()
        # The CPU pool gets each pick as a row of its own.
        on_pool = attrs.evolve(
            decoded,
            used=1,
            residual=None,
            host_x=recorder.pool_x,
            host_out=recorder.pool_out,
            host_jobs=recorder.exchange.pool_jobs.at(),
        )
        experts = PrefillExperts(
            layer=self._layer,
            cached_products=[*shared_products, pack, cached_places, *products],
            staged_products=[staged_places, *products],
            all_products=[*shared_products, pack, all_places, *products],
            to_host=ToHost(x=branch.x, host_x=recorder.pool_x, host_list=pool_picks, width=width, used=used),
            on_pool=on_pool,
            from_host=FromHost(x=picked, host_x=recorder.pool_out, host_list=pool_picks, width=width, used=1),
            add=add,
        )
        recorder.end_layer(routing=routing, experts=experts)

    def _exact_experts(
        self, recorder: PrefillRecorder, decoded: RunExperts, route: PromptRoute, pack: PackRows, *, out: Pointer
    ) -> ExactExperts:
        """Returns the step for the experts with few picks."""
        return ExactExperts(
            gate=decoded.gate,
            up=decoded.up,
            down=decoded.down,
            x=pack.x,
            packed_x=pack.packed_x,
            hidden=recorder.fixed(WORD_BYTES * decoded.experts * abi.MOST_EXACT_PICKS * 2 * decoded.gate.rows),
            out=out,
            jobs=recorder.fixed((1 + decoded.experts) * sizeof(abi.Tile)),
            order=route.order,
            arena=decoded.arena,
            used=decoded.used,
            width=decoded.width,
            is_clamped=decoded.is_clamped,
            limit=decoded.limit,
        )

    def _add_expert_products(
        self, recorder: PrefillRecorder, decoded: RunExperts, route: PromptRoute, *, x: Pointer, out: Pointer
    ) -> None:
        """Adds the two products of the experts with many picks. They skip each whose place is not in VRAM."""
        hidden = recorder.bytes_per_row(HALF_BYTES * decoded.used * decoded.gate.rows)
        up = Product(
            label="experts up",
            matrix=decoded.gate,
            up=decoded.up,
            x=x,
            out=hidden,
            tiles=route.tiles,
            order=route.order,
            places=recorder.places,
            arena=decoded.arena,
            used=decoded.used,
            experts=decoded.experts,
        )
        down_offset = decoded.gate.size_bytes + decoded.up.size_bytes
        down = attrs.evolve(
            up, label="experts down", matrix=decoded.down, up=None, x=hidden, out=out, slot_offset=down_offset
        )
        recorder.add_product(attrs.evolve(up, is_clamped=decoded.is_clamped, limit=decoded.limit))
        recorder.add_product(down)
