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

_Picks = NDArray[Any]


class SimulatedCache:
    """The engine's policy and its delays, on a device that fetches every miss."""

    def __init__(self, shape: Shape, fraction: float) -> None:
        offsets = range(0, int(fraction * shape.all_experts) * abi.SLOT_UNIT, abi.SLOT_UNIT)
        slots = SlotClass(abi.SLOT_UNIT, tuple(range(shape.layers)), tuple(offsets))
        self._shape, self._cache = (
            shape,
            ExpertCache(shape, CacheLayout((slots,)), [abi.AT_LOCKED] * shape.layers),
        )
        self._cache.swapped(self._cache.first_fill())
        self._placements = collections.deque(self._cache.publish(1) for _ in range(PLACEMENTS))

    @property
    def placement(self) -> Placement:
        return self._placements[0]

    def misses(self, picks: _Picks) -> int:
        """Ends a window that used `placement`."""
        shape, placement, picks = self._shape, self._placements.popleft(), picks.copy()
        places = placement.words[shape.table_at + picks["expert"] + shape.experts * np.arange(shape.layers)[:, None]]
        missed = np.flatnonzero((places < abi.AT_VRAM) & (picks["route"] != abi.BY_SKIP))
        picks["route"] = abi.BY_FETCH
        landed = missed[: len(placement.offers[0])]
        picks["landed"].flat[landed] = placement.offers[0][: len(landed)]
        self._cache.swapped(self._cache.observe(Trace(picks, picks[:0, 0]), placement, swap_cost=1))
        self._placements.append(self._cache.publish(1))
        return len(missed)


def _windows(
    blueprint: Blueprint, topics: list[list[int]], rows: int, cache: SimulatedCache | None, scores: bool = False
) -> Iterator[tuple[_Picks, NDArray[np.float32]]]:
    """Reads each topic, and yields each window's picks and logits. There are logits only if it `scores`."""
    sampling, limits = blueprint.sampling.for_device(0, blueprint.tokenizer.size, ()), blueprint.program.limits
    with open_direct(blueprint, device=None) as model:
        for tokens in topics:
            for at in range(0, len(tokens), rows):
                own, pages = tuple(tokens[at : at + rows]), tuple(range(limits.pages))
                run = Run(0, at, own, pages, limits.context, rows * bool(at), sampling, len(own) * scores, 0)
                flight = model.placed_window([run], cache.placement.words if cache else None)
                yield flight.trace().picks, model.backend.logits(run.scored)


def _lru_misses(uses: list[int], slots: int) -> int:
    held: collections.OrderedDict[int, None] = collections.OrderedDict()
    misses = 0
    for expert in uses:
        misses += expert not in held
        held[expert] = None
        held.move_to_end(expert)
        if len(held) > slots:
            held.popitem(last=False)
    return misses


def _belady_misses(uses: list[int], slots: int) -> int:
    """Knows the future, and may leave a missed expert out."""
    upcoming, next_uses = dict[int, int](), []
    for at in reversed(range(len(uses))):
        next_uses.append(upcoming.get(uses[at], len(uses) + at))
        upcoming[uses[at]] = at
    held, farthest, misses = set[int](), list[tuple[int, int]](), 0
    for expert, next_use in zip(uses, reversed(next_uses), strict=True):
        misses += expert not in held
        held.add(expert)
        heapq.heappush(farthest, (-next_use, expert))
        if len(held) > slots:
            held.remove(heapq.heappop(farthest)[1])
    return misses


def policies(blueprint: Blueprint, topics: list[list[int]]) -> None:
    shape = blueprint.program.shape
    picks = np.concatenate([picks for picks, _ in _windows(blueprint, topics, abi.MAX_ROWS, None)])
    uses = (picks["expert"] + shape.experts * np.arange(shape.layers)[:, None]).ravel()
    first_topic = np.bincount(uses[: len(topics[0]) * picks[0].size], minlength=shape.layers * shape.experts)
    print(
        f"hit rate over {len(picks)} tokens\n{'cached':8}"
        + "".join(f"{name:>9}" for name in ("static", "LRU", "Strata", "Belady"))
    )
    for fraction in (0.17, 0.38, 0.6):
        slots, cache = int(fraction * len(first_topic)), SimulatedCache(shape, fraction)
        static = int(np.isin(uses, np.argsort(-first_topic)[:slots], invert=True).sum())
        misses = (
            static,
            _lru_misses(uses.tolist(), slots),
            sum(cache.misses(row[None]) for row in picks),
            _belady_misses(uses.tolist(), slots),
        )
        print(f"{fraction:<8.0%}" + "".join(f"{1 - n / len(uses):9.1%}" for n in misses))


def _with_limits(blueprint: Blueprint, **changes: Any) -> Blueprint:
    limits = attrs.evolve(blueprint.program.limits, **changes)
    return attrs.evolve(blueprint, program=architectures.trace(architectures.read_weights(blueprint.files), limits))


def _divergence(logits: NDArray[np.float32], exact: NDArray[np.float32]) -> str:
    """The mean KL from the exact distribution, and how often the likeliest token is the same."""
    logits, exact = (rows - np.logaddexp.reduce(rows, axis=1, keepdims=True) for rows in (logits, exact))
    kl, same = (np.exp(exact) * (exact - logits)).sum(axis=1).mean(), np.mean(exact.argmax(1) == logits.argmax(1))
    return f"{kl:9.4f}{same:8.1%}"


def lossy(blueprint: Blueprint, topics: list[list[int]]) -> None:
    shape, exact = blueprint.program.shape, None
    tail = shape.used * 7 // 10
    print(f"38% cached, {sum(map(len, topics))} tokens\n{'':28}{'misses':>8}{'KL':>9}{'top-1':>8}")
    options: list[dict[str, Any]] = [{}, {"route_tail_skip": tail}, {"route_resident": 0.25}, {"route_resident": 0.5}]
    for option in options:
        cache, misses, rows = SimulatedCache(shape, 0.38), 0, []
        for picks, logits in _windows(_with_limits(blueprint, **option), topics, 1, cache, scores=True):
            rows.append(logits[0])
            misses += cache.misses(picks)
        exact = np.array(rows) if exact is None else exact
        print(f"{option or 'exact'!s:28}{misses / len(rows):8.1f}{_divergence(np.array(rows), exact)}")


def kv(blueprint: Blueprint, topics: list[list[int]]) -> None:
    exact = None
    print(f"{sum(map(len, topics))} tokens\n{'':8}{'KL':>9}{'top-1':>8}")
    for name in ("fp16", "int8", "k8v4", "q4_0"):
        windows = _windows(_with_limits(blueprint, kv=name), topics, abi.MAX_ROWS, None, scores=True)
        rows = np.concatenate([logits for _, logits in windows])
        exact = rows if exact is None else exact
        print(f"{name:8}{_divergence(rows, exact)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["policies", "lossy", "kv"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=512, help="from the start of each file")
    a = parser.parse_args()
    settings = Settings(device="cpu", spec=0, kv="fp16" if a.study == "kv" else "int8", max_context=a.tokens + 1)
    blueprint = make_blueprint(hub.locate(a.model), settings, Hardware(card=None, description="the CPU"))
    topics = [blueprint.tokenizer.encode(file.read_text("utf-8-sig"))[: a.tokens] for file in a.files]
    {"policies": policies, "lossy": lossy, "kv": kv}[a.study](blueprint, topics)


if __name__ == "__main__":
    main()
