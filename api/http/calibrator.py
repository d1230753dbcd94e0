"""POST /calibrate: the server times itself under other settings, and keeps those that are faster.

strata/planning/calibration.py says what to try, and what counts as a gain. Its terms are used here: an arm is the
server's own settings with one changed, and its work is the size of the request on which it is timed.
"""

import array
import contextlib
import json
import random
from collections.abc import Awaitable, Callable
from pydoc_data.topics import topics

import attrs
import trio
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from strata.api.embedded.engine import Engine
from strata.api.embedded.request_queue import WhenFull
from strata.api.http.asgi import StreamWriter, engine_of, while_connected
from strata.errors import BusyError, EngineError, RequestError, StrataError
from strata.events import Finish
from strata.planning import calibration
from strata.planning.calibration import MOST_ROUNDS, Arm, Verdict, Work
from strata.settings.fields import DEFAULT_CALIBRATION_ROUNDS, FIELDS, Settings, spelled
from strata.text.preparer import Prepared
from strata.text.sampling import Sampling

_LEAST_ROUNDS = 2  # one would say nothing about the noise
_TEXT_LENGTH = 100_000  # characters, from which each round cuts its prompts anew
_IDLE_POLL_S = 0.2
PATIENCE_S = 60  # for one timing that no client disturbs. A chat in between is usually over sooner.
_SAMPLING = Sampling(temperature=1, top_k=20, top_p=1, ignore_eos=True)  # a greedy reply could loop, and always hit


def _times_prefill(work: Work) -> bool:
    """Returns whether this work's prompt is what is timed, and not its reply."""
    return work.reply_tokens == 1


def _check_patience(gives_up_at: float) -> None:
    if trio.current_time() > gives_up_at:
        raise BusyError(
            f"Other requests have kept the server busy for {PATIENCE_S:g} s, so the calibration gives up and changes "
            "nothing. Calibrate when the server is idle."
        )


def _verdict_line(arm: Arm, verdict: Verdict) -> str:
    setting = f"{arm.name} {spelled(arm.name, arm.value)}"
    work = f"{arm.work.prompt_tokens:,}-token prompts" if _times_prefill(arm.work) else "decoding"
    kept = "  kept" if verdict.wins else ""
    return f"{setting:28}{verdict.gain:+7.1%} on {work:21} p = {verdict.p:.3f}{kept}"


class Calibration:
    """One calibration of a running engine, which reports its progress through `say`. Its request owns it."""

    def __init__(self, engine: Engine, say: Callable[[str], Awaitable[None]]) -> None:
        self._engine = engine
        self._say = say
        self._own_settings = engine.configuration.settings

    async def run(self, rounds: int) -> None:
        """Times every arm, and puts the winners in force. Cancellation leaves the server's settings as they were."""
        arms, skipped = calibration.plan(self._engine.blueprint, self._engine.configuration)
        for name, why in skipped.items():
            await self._say(f"{name} is left alone: {why}")
        ratios = await self._measure(arms, rounds) if arms else []
        winners: dict[str, object] = {}
        for arm, verdict in zip(arms, calibration.judge(arms, ratios), strict=True):
            await self._say(_verdict_line(arm, verdict))
            if verdict.wins:
                winners[arm.name] = arm.value
        if winners:
            await self._keep(winners)
        else:
            await self._say("Nothing is stored: no gain is above the noise.")

    async def _measure(self, arms: list[Arm], rounds: int) -> list[list[float]]:
        """Returns, for each arm and round, the arm's speed divided by that of the server's own settings.

        Each round runs the server's own settings and every arm once, in a new order, so that drift favours none. The
        prompts are running text, Python's help, since random tokens are routed and drafted unlike any real text.
        """
        words = " ".join(topics.values()).split()
        tokens = await self._engine.tokenize(" ".join(words)[:_TEXT_LENGTH])
        ratios: dict[Arm, list[float]] = {arm: [] for arm in arms}
        for round_number in range(1, rounds + 1):
            await self._say(f"round {round_number} of {rounds}")
            for work in dict.fromkeys(arm.work for arm in arms):
                start = random.randrange(len(tokens) - work.prompt_tokens)
                prompt = tokens[start : start + work.prompt_tokens]
                if round_number == 1:
                    await self._speed(self._own_settings, prompt, work)  # the first request of its size is slow
                group = [arm for arm in arms if arm.work == work]
                order = [None, *group]
                random.shuffle(order)
                speeds = {arm: await self._speed(self._settings_of(arm), prompt, work) for arm in order}
                for arm in group:
                    ratios[arm].append(speeds[arm] / speeds[None])
        return list(ratios.values())

    def _settings_of(self, arm: Arm | None) -> Settings:
        """Returns an arm's settings, or for None the server's own."""
        if arm is None:
            return self._own_settings
        return attrs.evolve(self._own_settings, **{arm.name: arm.value})

    async def _speed(self, settings: Settings, prompt: list[int], work: Work) -> float:
        """Returns the inverse of the work's time. Clients come first: a timing that one overlaps is made again."""
        engine = self._engine
        gives_up_at = trio.current_time() + PATIENCE_S
        while True:
            await self._wait_until_idle(gives_up_at)
            ended_before = engine.totals.requests
            finish = await self._generate(settings, prompt, work)
            if engine.configuration.settings != self._own_settings:
                raise EngineError("The config was edited meanwhile. Calibrate again.")
            ran_alone = not engine.open_requests and engine.totals.requests == ended_before + 1
            if ran_alone:
                return 1 / (finish.prompt_ms if _times_prefill(work) else finish.reply_ms)
            _check_patience(gives_up_at)

    async def _wait_until_idle(self, gives_up_at: float) -> None:
        if self._engine.open_requests:
            await self._say("waiting for other requests to end")
        while self._engine.open_requests:
            _check_patience(gives_up_at)
            await trio.sleep(_IDLE_POLL_S)

    async def _generate(self, settings: Settings, prompt: list[int], work: Work) -> Finish:
        """Runs one request under `settings`, and then puts the configuration's settings back in force."""
        sampling = attrs.evolve(_SAMPLING, max_tokens=work.reply_tokens)
        prepared = Prepared(tokens=array.array("i", prompt), sampling=sampling, is_stored=False)
        try:
            self._engine.tune(settings)
            async with self._engine.run(prepared, WhenFull.WAIT) as events:
                *_, finish = [event async for event in events]
        finally:
            self._engine.tune(self._engine.configuration.settings)
        assert isinstance(finish, Finish)
        return finish

    async def _keep(self, winners: dict[str, object]) -> None:
        """Stores the winners beside those of earlier calibrations, and puts them in force."""
        engine = self._engine
        path = calibration.stored_path(engine.blueprint, self._own_settings)
        merged = {**engine.configuration.calibrated, **winners}
        values = {name: value for name, value in merged.items() if value != FIELDS[name].default}
        try:
            calibration.store(path, values)
        except OSError as error:
            raise EngineError(f"The calibration could not be stored in {path}: {error.strerror}.") from None
        engine.configure(attrs.evolve(engine.configuration, calibrated=values))
        await self._say(f"In force now, and stored for later starts in {path}")


def _json_line(**fields: object) -> str:
    return json.dumps(fields) + "\n"


class _Progress(Response):
    """The response that runs a calibration. A client that leaves cancels it.

    It is made of lines of JSON: any number of {"say": ...}, and last {"done": true} or {"error": ...}.
    """

    def __init__(self, engine: Engine, rounds: int, one_at_a_time: trio.Lock) -> None:
        self._engine = engine
        self._rounds = rounds
        self._one_at_a_time = one_at_a_time

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._one_at_a_time.locked():
            raise HTTPException(409, "Another calibration is running. Wait for it to end.")
        writer = StreamWriter(send, "application/x-ndjson")
        with contextlib.suppress(ClientDisconnect):
            async with self._one_at_a_time:
                last_line = await while_connected(receive, self._calibrate, writer)
            await writer.end(last_line)

    async def _calibrate(self, writer: StreamWriter) -> str:
        """Writes all lines but the last, which it returns."""

        async def say(text: str) -> None:
            await writer.write(_json_line(say=text))

        await writer.start()
        try:
            await Calibration(self._engine, say).run(self._rounds)
        except StrataError as error:
            return _json_line(error={"message": str(error)})
        return _json_line(done=True)


def calibration_route() -> Route:
    """Returns the route, which is for an app on the engine's own trio loop."""
    one_at_a_time = trio.Lock()

    async def route(request: Request) -> Response:
        rounds = request.query_params.get("rounds", str(DEFAULT_CALIBRATION_ROUNDS))
        if rounds not in map(str, range(_LEAST_ROUNDS, MOST_ROUNDS + 1)):
            raise RequestError(f"rounds must be a whole number from {_LEAST_ROUNDS} to {MOST_ROUNDS}.")
        return _Progress(engine_of(request), int(rounds), one_at_a_time)

    return Route("/calibrate", route, methods=["POST"])
