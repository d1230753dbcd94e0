"""Studies a real model on the CPU back end, with a simulated VRAM cache. Each file is a topic.

`policies` replays the routing through the engine's cache policy and three others.
`lossy` measures what the lossy routing options do to the next-token distributions, and `kv` what the KV formats do.
"""

import argparse
import collections
import heapq
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from strata import architectures
from strata.benchmarks.direct import open_direct
from strata.experts.cache import ExpertCache
from strata.experts.placement import Placement, Trace
from strata.experts.slots import PLACEMENTS, CacheLayout, SlotClass
from strata.files import hub
from strata.kernels import abi
from strata.planning.blueprint import Blueprint, make_blueprint
from strata.planning.card import Hardware
from strata.program.program import Shape
from strata.scheduling.runs import Run
from strata.settings.fields import DEFAULT_MODEL, Settings

_Picks = NDArray[Any]  # the `Pick` structs of a window, as [row, layer, pick]
_Logits = NDArray[np.float32]  # as [row, token]
_Topics = list[list[int]]  # the tokens of each file

# These shares of the experts stand for a small, a middling and a large card.
_CACHED_SHARES = (0.17, 0.38, 0.6)
_LOSSY_CACHED_SHARE = 0.38
_KV_FORMATS = ("fp16", "int8", "k8v4", "q4_0")  # The others are compared with the first.


def _expert_numbers(picks: _Picks, shape: Shape) -> NDArray[Any]:
    """Returns the number of each picked expert among those of all layers."""
    first_of_layer = shape.experts * np.arange(shape.layers)[:, None]
    numbers: NDArray[Any] = picks["expert"] + first_of_layer
    return numbers


class SimulatedCache:
    """The engine's expert cache with its delays, on an imagined device that fetches every miss."""

    def __init__(self, shape: Shape, cached_share: float) -> None:
        self._shape = shape
        slots = int(cached_share * shape.all_experts)
        offsets = tuple(slot * abi.SLOT_UNIT for slot in range(slots))
        layout = CacheLayout((SlotClass(abi.SLOT_UNIT, tuple(range(shape.layers)), offsets),))
        self._cache = ExpertCache(shape, layout, [abi.AT_LOCKED] * shape.all_experts)
        self._cache.swapped(self._cache.first_fill())
        # As in the engine, a placement is published some windows before it is used.
        self._placements = collections.deque(self._cache.publish(pcie_shares=[1]) for _ in range(PLACEMENTS))

    @property
    def placement(self) -> Placement:
        """The placement that the next window uses."""
        return self._placements[0]

    def end_window(self, picks: _Picks) -> int:
        """Lets the cache learn from a window that used `placement`, and returns how many of its picks missed."""
        placement = self._placements.popleft()
        places = placement.words[self._shape.table_at + _expert_numbers(picks, self._shape)]
        missed = np.flatnonzero((places < abi.AT_VRAM) & (picks["route"] != abi.BY_SKIP))

        # The first misses land in the expert slots on offer.
        offered = placement.offers[0]
        landed = missed[: len(offered)]
        fetched = picks.copy()
        fetched["route"] = abi.BY_FETCH
        fetched["landed"].flat[landed] = offered[: len(landed)]

        no_draft_picks = fetched[:0, 0]
        swaps = self._cache.observe(Trace(fetched, no_draft_picks), placement, swap_cost=1)
        self._cache.swapped(swaps)
        self._placements.append(self._cache.publish(pcie_shares=[1]))
        return len(missed)


@attrs.frozen(eq=False)
class _WindowResult:
    """What one window routed to, and the logits of its rows if they were asked for."""

    picks: _Picks
    logits: _Logits


def _run_windows(
    blueprint: Blueprint, topics: _Topics, *, rows: int, cache: SimulatedCache | None = None, with_logits: bool = False
) -> Iterator[_WindowResult]:
    """Reads each topic as a new sequence, in windows of that many rows. The caller ends each window in `cache`."""
    sampling = blueprint.sampling.for_device(prompt_tokens=0, vocabulary=blueprint.tokenizer.size, end_tokens=())
    limits = blueprint.program.limits
    with open_direct(blueprint, devices=()) as model:
        for topic in topics:
            for position in range(0, len(topic), rows):
                tokens = tuple(topic[position : position + rows])
                run = Run(
                    slot=0,
                    position=position,
                    tokens=tokens,
                    pages=tuple(range(limits.pages)),
                    end=limits.context,
                    replay=rows if position > 0 else 0,
                    sampling=sampling,
                    scored=len(tokens) if with_logits else 0,
                    next_token=0,  # Any token will do. With one given, nothing is sampled.
                )
                window = model.placed_window([run], cache.placement.words if cache else None)
                yield _WindowResult(window.trace().picks, model.backend.logits(run.scored))


def _static_misses(uses: NDArray[Any], counts: NDArray[Any], slots: int) -> int:
    """Counts the misses of a cache that never changes, and holds the experts with the highest `counts`."""
    held = np.argsort(-counts)[:slots]
    return int(np.isin(uses, held, invert=True).sum())


def _lru_misses(uses: list[int], slots: int) -> int:
    """Counts the misses of a cache that evicts the expert which was used longest ago."""
    held: collections.OrderedDict[int, None] = collections.OrderedDict()
    misses = 0
    for expert in uses:
        if expert not in held:
            misses += 1
        held[expert] = None
        held.move_to_end(expert)
        if len(held) > slots:
            held.popitem(last=False)
    return misses


def _next_uses(uses: list[int]) -> list[int]:
    """Returns when the expert of each use is used again. For its last use, that is a time after the end."""
    upcoming: dict[int, int] = {}
    next_uses = []
    for time, expert in reversed(list(enumerate(uses))):
        next_uses.append(upcoming.get(expert, len(uses) + time))
        upcoming[expert] = time
    return next_uses[::-1]


def _belady_misses(uses: list[int], slots: int) -> int:
    """Counts the fewest misses possible: the cache evicts the expert that is needed last, even the one just missed."""
    held: set[int] = set()
    latest_first: list[tuple[int, int]] = []
    misses = 0
    for expert, next_use in zip(uses, _next_uses(uses), strict=True):
        if expert not in held:
            misses += 1
        held.add(expert)
        heapq.heappush(latest_first, (-next_use, expert))
        if len(held) > slots:
            _, evicted = heapq.heappop(latest_first)
            held.remove(evicted)
    return misses


def _study_policies(blueprint: Blueprint, topics: _Topics) -> None:
    """Prints each policy's hit rate at each size of the cache. The static cache is filled for the first topic."""
    shape = blueprint.program.shape
    picks = np.concatenate([window.picks for window in _run_windows(blueprint, topics, rows=abi.MAX_ROWS)])
    numbers = _expert_numbers(picks, shape)
    uses = numbers.ravel()
    experts = shape.layers * shape.experts
    counts_in_first_topic = np.bincount(numbers[: len(topics[0])].ravel(), minlength=experts)

    print(f"hit rate over {len(picks)} tokens")
    print(f"{'cached':8}{'static':>9}{'LRU':>9}{'Strata':>9}{'Belady':>9}")
    for share in _CACHED_SHARES:
        slots = int(share * experts)
        cache = SimulatedCache(shape, share)
        misses_by_policy = (
            _static_misses(uses, counts_in_first_topic, slots),
            _lru_misses(uses.tolist(), slots),
            sum(cache.end_window(row[np.newaxis]) for row in picks),
            _belady_misses(uses.tolist(), slots),
        )
        print(f"{share:<8.0%}" + "".join(f"{1 - misses / len(uses):9.1%}" for misses in misses_by_policy))


def _with_limits(blueprint: Blueprint, **changes: Any) -> Blueprint:
    """Returns the blueprint with its program traced anew, under changed limits."""
    limits = attrs.evolve(blueprint.program.limits, **changes)
    program = architectures.trace(architectures.read_weights(blueprint.files), limits)
    return attrs.evolve(blueprint, program=program)


def _log_softmax(logits: _Logits) -> _Logits:
    log_total: _Logits = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return logits - log_total


def _divergence_columns(logits: _Logits, exact_logits: _Logits) -> str:
    """Formats the mean KL divergence from the exact distribution, and how often the likeliest token is the same."""
    changed = _log_softmax(logits)
    exact = _log_softmax(exact_logits)
    divergence = (np.exp(exact) * (exact - changed)).sum(axis=1).mean()
    same_top = np.mean(exact.argmax(axis=1) == changed.argmax(axis=1))
    return f"{divergence:9.4f}{same_top:8.1%}"


def _study_lossy(blueprint: Blueprint, topics: _Topics) -> None:
    """Prints the misses per token and the divergence of each lossy routing option, after those of exact routing."""
    shape = blueprint.program.shape
    variants: list[dict[str, Any]] = [
        {},
        {"route_tail_skip": shape.used * 7 // 10},
        {"route_resident": 0.25},
        {"route_resident": 0.5},
    ]
    print(f"{_LOSSY_CACHED_SHARE:.0%} cached, {sum(map(len, topics))} tokens")
    print(f"{'':28}{'misses':>8}{'KL':>9}{'top-1':>8}")
    exact_logits = None
    for changes in variants:
        cache = SimulatedCache(shape, _LOSSY_CACHED_SHARE)
        misses = 0
        rows = []
        for window in _run_windows(_with_limits(blueprint, **changes), topics, rows=1, cache=cache, with_logits=True):
            rows.append(window.logits[0])
            misses += cache.end_window(window.picks)
        logits = np.array(rows)
        if exact_logits is None:
            exact_logits = logits
        name = str(changes) if changes else "exact"
        print(f"{name:28}{misses / len(logits):8.1f}{_divergence_columns(logits, exact_logits)}")


def _study_kv(blueprint: Blueprint, topics: _Topics) -> None:
    """Prints the divergence of each KV format from FP16."""
    print(f"{sum(map(len, topics))} tokens")
    print(f"{'':8}{'KL':>9}{'top-1':>8}")
    exact_logits = None
    for name in _KV_FORMATS:
        windows = _run_windows(_with_limits(blueprint, kv=name), topics, rows=abi.MAX_ROWS, with_logits=True)
        logits = np.concatenate([window.logits for window in windows])
        if exact_logits is None:
            exact_logits = logits
        print(f"{name:8}{_divergence_columns(logits, exact_logits)}")


_STUDIES = {"policies": _study_policies, "lossy": _study_lossy, "kv": _study_kv}


def main() -> None:
    """Runs the study that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=list(_STUDIES))
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=512, help="from the start of each file")
    options = parser.parse_args()
    kv_format = "fp16" if options.study == "kv" else "int8"
    settings = Settings(device="cpu", spec=0, kv=kv_format, max_context=options.tokens + 1)
    blueprint = make_blueprint(hub.locate(options.model), settings, Hardware(cards=(), description="the CPU"))
    topics = [blueprint.tokenizer.encode(file.read_text("utf-8-sig"))[: options.tokens] for file in options.files]
    _STUDIES[options.study](blueprint, topics)


if __name__ == "__main__":
    main()
