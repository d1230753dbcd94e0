"""Writes the body of /stats as Prometheus metrics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from strata.api.embedded.lifecycle import ModelState

State = Mapping[str, Any]


def _empty_metric(name: str, meaning: str) -> Metric:
    """Returns a counter if the name ends in _total, as is Prometheus's convention, and otherwise a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(name.removesuffix("_total"), meaning, kind)


def _single(name: str, meaning: str, value: float) -> Metric:
    """Returns a metric of one value."""
    metric = _empty_metric(name, meaning)
    metric.add_sample(name, {}, value)
    return metric


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    """Returns a metric with a value for each key of `values`, which becomes the text of `label`."""
    metric = _empty_metric(name, meaning)
    for key, value in values.items():
        metric.add_sample(name, {label: key}, value)
    return metric


def _per_second(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds else 0


def _llama_server_metrics(state: State) -> Iterator[Metric]:
    """Yields the metrics that llama-server has too. They go by its names, so that its dashboards work."""
    totals = state["totals"]
    fresh_tokens = totals["prompt_tokens"] - totals["cached_tokens"]
    prompt_s = totals["prompt_ms"] / 1000
    yield _single("llamacpp:prompt_tokens_total", "Prompt tokens that were read, not cached.", fresh_tokens)
    yield _single("llamacpp:prompt_seconds_total", "Time spent reading them.", prompt_s)
    yield _single("llamacpp:prompt_tokens_seconds", "Their mean speed, in tok/s.", _per_second(fresh_tokens, prompt_s))

    reply_s = totals["reply_ms"] / 1000
    yield _single("llamacpp:tokens_predicted_total", "Tokens of replies.", totals["reply_tokens"])
    yield _single("llamacpp:tokens_predicted_seconds_total", "Time spent decoding them.", reply_s)
    decode_speed = _per_second(totals["decoded_tokens"], reply_s)
    yield _single("llamacpp:predicted_tokens_seconds", "The mean decode speed, in tok/s.", decode_speed)

    busy_slots = [slot for slot in state["slots"] if slot["is_processing"]]
    yield _single("llamacpp:requests_processing", "Requests that run.", len(busy_slots))
    yield _single("llamacpp:requests_deferred", "Requests that wait.", state["waiting"])


def _model_metrics(state: State) -> Iterator[Metric]:
    is_in_state = {name.value: name == state["state"] for name in ModelState}
    yield _labelled("strata_model_state", "1 for the state that the model is in.", "state", is_in_state)
    yield _single("strata_model_loads_total", "Times that the model was loaded.", state["loads"])


def _request_metrics(totals: State) -> Iterator[Metric]:
    ends = {name: totals[name] for name in ("failed", "cancelled", "refused")}
    ends["finished"] = totals["requests"] - totals["failed"] - totals["cancelled"]
    yield _labelled("strata_requests_total", "Requests, by how they ended.", "end", ends)
    yield _single("strata_cached_tokens_total", "Prompt tokens that needed no reading.", totals["cached_tokens"])
    yield _single("strata_drafts_total", "Drafts that were checked.", totals["drafts"])
    yield _single("strata_drafts_accepted_total", "Drafts that were kept.", totals["drafts_accepted"])


def _memory_metrics(state: State) -> Iterator[Metric]:
    planned_bytes = {"vram": 0, "ram": 0, "drive": 0}
    for row in state["planned"]:
        planned_bytes[row["tier"].lower()] += row["bytes"]
    yield _labelled("strata_planned_bytes", "The memory plan.", "tier", planned_bytes)
    yield _single("strata_kv_bytes", "KV pages in use.", state["kv_bytes"])
    yield _single("strata_stored_bytes", "RAM that stored conversations take.", state["stored_bytes"])
    yield _single("strata_stored_conversations", "Conversations that can resume.", state["conversations"])


def _expert_cache_metrics(cache: State) -> Iterator[Metric]:
    yield _labelled("strata_expert_picks_total", "Experts that windows chose.", "route", cache["picks"])
    yield _labelled("strata_experts", "Experts, by the fastest place that has them.", "place", cache["counts"])
    yield _single("strata_expert_cache_bytes", "VRAM that experts take.", cache["vram_bytes"])
    yield _single("strata_pcie_share", "Share of the missed experts that the GPU fetches.", cache["pcie_share"])


def _card_metrics(cards: Sequence[State]) -> Iterator[Metric]:
    """The label `stage` is a card's place in --gpu, which may name one card twice."""
    layers = _empty_metric("strata_card_layers", "Layers that a card runs.")
    planned = _empty_metric("strata_card_planned_bytes", "VRAM that the memory plan takes of a card.")
    experts = _empty_metric("strata_card_experts", "Experts in a card's cache.")
    picks = _empty_metric("strata_card_expert_picks_total", "Experts that a card's layers chose.")
    pcie_share = _empty_metric("strata_card_pcie_share", "Share of its missed experts that a card fetches.")
    for stage, card in enumerate(cards):
        labels = {"stage": str(stage), "gpu": str(card["gpu"]), "name": card["name"]}
        layers.add_sample(layers.name, labels, card["layers"])
        planned.add_sample(planned.name, labels, card["planned_bytes"])
        if cache := card["cache"]:
            experts.add_sample(experts.name, labels, cache["experts"])
            pcie_share.add_sample(pcie_share.name, labels, cache["pcie_share"])
            for route, count in cache["picks"].items():
                picks.add_sample(f"{picks.name}_total", labels | {"route": route}, count)
    yield from (metric for metric in (layers, planned, experts, picks, pcie_share) if metric.samples)


@attrs.frozen
class _Snapshot(Collector):
    """The metrics of one moment, in the form that prometheus_client writes from."""

    state: State

    def collect(self) -> Iterator[Metric]:
        yield from _llama_server_metrics(self.state)
        yield _labelled("strata_info", "Always 1.", "version", {self.state["version"]: 1})
        yield from _model_metrics(self.state)
        yield from _request_metrics(self.state["totals"])
        yield from _memory_metrics(self.state)
        yield from _card_metrics(self.state["cards"])
        if cache := self.state["cache"]:
            yield from _expert_cache_metrics(cache)


def prometheus_text(state: State) -> bytes:
    """Returns the body of /metrics, given that of /stats."""
    return generate_latest(_Snapshot(state))
