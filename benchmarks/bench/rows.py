"""Turns timed replies into the rows of a report. Where the server states its own times, a row uses those."""

from collections.abc import Iterable, Iterator, Sequence

from strata.benchmarks.bench.client import TimedReply
from strata.benchmarks.bench.results import Clock, Row


def speeds(tokens_and_seconds: Iterable[tuple[float, float | None]]) -> list[float]:
    """Returns tokens a second for each pair that has both tokens and a time."""
    return [tokens / seconds for tokens, seconds in tokens_and_seconds if tokens > 0 and seconds]


def decode_speeds_by_server(replies: Sequence[TimedReply]) -> list[float]:
    return speeds((reply.decoded_tokens, reply.server_decode_s) for reply in replies)


def _by_best_clock(name: str, unit: str, by_server: list[float], by_client: list[float], size: int | None) -> Row:
    if by_server:
        return Row(name, unit, by_server, clock=Clock.SERVER, other_clock=by_client, size=size)
    return Row(name, unit, by_client, clock=Clock.CLIENT, size=size)


def decode_speed(name: str, replies: Sequence[TimedReply]) -> Row:
    """Returns the speed of each reply from its first token to its last."""
    by_client = speeds((reply.decoded_tokens, reply.last_token_at - reply.first_token_at) for reply in replies)
    return _by_best_clock(name, "tok/s", decode_speeds_by_server(replies), by_client, size=None)


def prefill_speed(name: str, replies: Sequence[TimedReply], size: int | None = None) -> Row:
    """Returns the speed at which the uncached part of each prompt was read."""
    by_server = speeds((reply.fresh_tokens, reply.server_prompt_s) for reply in replies)
    by_client = speeds((reply.fresh_tokens, reply.first_token_at - reply.sent_at) for reply in replies)
    return _by_best_clock(name, "tok/s", by_server, by_client, size)


def prefill_time(name: str, replies: Sequence[TimedReply], size: int) -> Row:
    """Returns the time that each prompt took to read."""
    by_server = [1000 * reply.server_prompt_s for reply in replies if reply.server_prompt_s]
    by_client = [reply.first_token_ms for reply in replies]
    return _by_best_clock(name, "ms", by_server, by_client, size)


def first_token(name: str, replies: Sequence[TimedReply]) -> Row:
    """Returns the time that the client waited for the first token of each reply."""
    return Row(f"{name}: first token", "ms", [reply.first_token_ms for reply in replies])


def follow_ups(name: str, replies: Sequence[TimedReply]) -> Iterator[Row]:
    """Yields the wait for the first token, and how much of each prompt was read and how much was cached."""
    yield first_token(name, replies)
    counted = [reply for reply in replies if reply.cached_tokens is not None]
    yield Row(f"{name}: fresh", "tokens", [reply.fresh_tokens for reply in counted], clock=Clock.NONE)
    yield Row(f"{name}: cached", "tokens", [reply.cached_tokens or 0 for reply in counted], clock=Clock.NONE)
