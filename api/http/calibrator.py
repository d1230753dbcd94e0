"""POST /calibrate: the server times the arms of strata/calibration.py on itself, and keeps the winners."""

import array
import json
import random
from collections.abc import Awaitable, Callable
from pydoc_data.topics import topics

import attrs
import trio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from strata.api.embedded.engine import Engine
from strata.api.http.generation import client_leaves, engine_of
from strata.errors import EngineError, RequestError, StrataError, ungrouped
from strata.events import Finish
from strata.planning import calibration
from strata.planning.calibration import DEFAULT_ROUNDS, MOST_ROUNDS, Arm, Work
from strata.settings.configuration import spelled
from strata.settings.fields import FIELDS
from strata.text.preparer import Prepared
from strata.text.sampling import Sampling

_TEXT_LENGTH, _IDLE_POLL_S = 100_000, 0.2
_SAMPLING = Sampling(temperature=1, top_k=20, top_p=1, ignore_eos=True)  # a greedy reply could loop, and always hit


class _Calibration:
    def __init__(self, engine: Engine, say: Callable[[str], Awaitable[None]]) -> None:
        self._engine, self._say, self._settings = engine, say, engine._configuration.settings

    async def run(self, rounds: int) -> None:
        """Cancellation leaves the server's settings as they were."""
        arms, skipped = calibration.plan(self._engine._blueprint, self._engine._configuration)
        for name, why in skipped.items():
            await self._say(f"{name} is left alone: {why}")
        won, verdicts = dict[str, object](), calibration.judge(arms, await self._measure(arms, rounds) if arms else [])
        for (name, value, work), (gain, p, wins) in zip(arms, verdicts, strict=True):
            setting, what = f"{name} {spelled(name, value)}", "decoding"
            what = f"{work.prompt_tokens:,}-token prompts" if work.reply_tokens == 1 else what
            await self._say(f"{setting:28}{gain:+7.1%} on {what:21} p = {p:.3f}{'  kept' * wins}")
            won |= {name: value} if wins else {}
        await self._say(await self._keep(won) if won else "Nothing is stored: no gain is above the noise.")

    async def _measure(self, arms: list[Arm], rounds: int) -> list[list[float]]:
        """Each round runs the server's own values and every arm once, in a new order, so that drift favours none.

        The prompts are running text, Python's help, since random tokens are routed and drafted unlike any real one.
        """
        text = await self._engine.tokenize(" ".join(" ".join(topics.values()).split())[:_TEXT_LENGTH])
        ratios = {arm: list[float]() for arm in arms}
        for done in range(rounds):
            await self._say(f"round {done + 1} of {rounds}")
            for work in dict.fromkeys(arm.work for arm in arms):
                first, group = random.randrange(len(text) - work.prompt_tokens), [a for a in arms if a.work == work]
                prompt = text[first : first + work.prompt_tokens]
                if not done:
                    await self._speed(None, prompt, work)  # the first of its size is slow
                order = random.sample([None, *group], 1 + len(group))
                speeds = {arm: await self._speed(arm, prompt, work) for arm in order}
                for arm in group:
                    ratios[arm].append(speeds[arm] / speeds[None])
        return list(ratios.values())

    async def _speed(self, arm: Arm | None, prompt: list[int], work: Work) -> float:
        """Clients come first: a timing that one overlaps is made again, once they have left."""
        engine, sampling = self._engine, attrs.evolve(_SAMPLING, max_tokens=work.reply_tokens)
        while True:
            if engine._open:
                await self._say("waiting for other requests to end")
            while engine._open:
                await trio.sleep(_IDLE_POLL_S)
            ended = engine._totals.requests
            try:
                await engine._tune(attrs.evolve(self._settings, **{arm.name: arm.value} if arm else {}))
                async with engine._run(Prepared(array.array("i", prompt), sampling, is_stored=False)) as events:
                    finish = [event async for event in events][-1]
            finally:
                await engine._tune(engine._configuration.settings)
            if engine._configuration.settings != self._settings:
                raise EngineError("The config was edited meanwhile. Calibrate again.")
            if not engine._open and engine._totals.requests == ended + 1:
                assert isinstance(finish, Finish)
                return 1 / (finish.prompt_ms if work.reply_tokens == 1 else finish.reply_ms)

    async def _keep(self, won: dict[str, object]) -> str:
        engine = self._engine
        path, values = calibration.stored_path(engine._blueprint, self._settings), {**engine._configuration.calibrated}
        values = {name: value for name, value in (values | won).items() if value != FIELDS[name].default}
        try:
            calibration.store(path, values)
        except OSError as error:
            raise EngineError(f"The calibration could not be stored in {path}: {error.strerror}.") from None
        await engine._configure(attrs.evolve(engine._configuration, calibrated=values))
        return f"In force now, and stored for later starts in {path}"


class _Progress(Response):
    """Lines of JSON: {"say": ...}, and last {"done": true} or {"error": ...}. A client that leaves cancels it."""

    def __init__(self, engine: Engine, rounds: int, turn: trio.Lock) -> None:
        self._engine, self._rounds, self._turn = engine, rounds, turn

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(**line: object) -> None:
            body = f"{json.dumps(line)}\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": "say" in line})

        async def cancel_on_leaving() -> None:
            await client_leaves(receive)
            nursery.cancel_scope.cancel()

        if self._turn.locked():
            raise HTTPException(409, "Another calibration is running. Wait for it to end.")
        with ungrouped():
            async with self._turn, trio.open_nursery() as nursery:
                nursery.start_soon(cancel_on_leaving)
                headers = [(b"content-type", b"application/x-ndjson"), (b"x-accel-buffering", b"no")]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                try:
                    await _Calibration(self._engine, lambda text: write(say=text)).run(self._rounds)
                    await write(done=True)
                except StrataError as error:
                    await write(error={"message": str(error)})
                nursery.cancel_scope.cancel()


def calibration_route() -> Route:
    turn = trio.Lock()

    async def route(request: Request) -> Response:
        rounds = request.query_params.get("rounds", str(DEFAULT_ROUNDS))
        if rounds not in map(str, range(2, MOST_ROUNDS + 1)):
            raise RequestError(f"rounds must be a whole number from 2 to {MOST_ROUNDS}.")
        return _Progress(engine_of(request), int(rounds), turn)

    return Route("/calibrate", route, methods=["POST"])
