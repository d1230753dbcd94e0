"""The engine's end of worker.py."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import attrs
import trio

from strata.api.embedded import worker
from strata.api.embedded.portal import STOPPED
from strata.errors import BusyError, EngineError, RequestError, StrataError
from strata.text.messages import TOO_DEEP
from strata.text.preparer import Preparer

T = TypeVar("T")
P = ParamSpec("P")
_MAX_JOBS = 256


@attrs.define
class _Job:
    pickled: bytes | None  # None once its caller has left
    result: Any = attrs.Factory(lambda: EngineError(STOPPED))
    is_done: trio.Event = attrs.Factory(trio.Event)


async def _read(stream: trio.abc.ReceiveStream, size_bytes: int) -> bytearray:
    data = bytearray()
    while len(data) < size_bytes:
        if not (more := await stream.receive_some(min(size_bytes - len(data), 1 << 18))):
            raise trio.BrokenResourceError
        data += more
    return data


class WorkerLink:
    """Runs jobs in order. The first starts the process, and so does the next after one that ended it."""

    def __init__(self, model: Path, context: int) -> None:
        self._command = [sys.executable, "-P", "-m", worker.__name__, str(model.absolute()), str(context)]
        self._sender, self._jobs = trio.open_memory_channel[_Job](_MAX_JOBS)
        self._process: trio.Process | None = None

    async def call(self, function: Callable[Concatenate[Preparer, P], T], *arguments: P.args, **_: P.kwargs) -> T:
        """`function(preparer, *arguments)` in the worker. If it is cancelled, a job that has begun still runs out."""
        try:
            job = _Job(pickle.dumps((function, arguments)))
            self._sender.send_nowait(job)
        except RecursionError:
            raise RequestError(TOO_DEEP) from None
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise RequestError(f"A request may hold only what JSON can: {error}.") from None
        except trio.WouldBlock:
            raise BusyError(f"{_MAX_JOBS} requests wait to be tokenized already. Try again later.") from None
        except trio.ClosedResourceError:
            raise EngineError(STOPPED) from None
        try:
            await job.is_done.wait()
        finally:
            job.pickled = None
        if isinstance(job.result, StrataError):
            raise job.result
        result: T = job.result
        return result

    async def run(self) -> None:
        """Cancellation ends the process, and fails the jobs that are left."""
        try:
            async for job in self._jobs:
                try:
                    job.result = job.pickled and await self._exchange(job.pickled)
                finally:
                    job.is_done.set()
        finally:
            self._sender.close()
            with trio.CancelScope(shield=True):
                async for job in self._jobs:
                    job.is_done.set()
                await self._end_process()

    async def _exchange(self, job: bytes) -> Any:
        if not self._process or self._process.returncode is not None:
            await self._end_process()
            variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
            self._process = await trio.lowlevel.open_process(  # in its own session, where Ctrl-C does not reach it
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | variables,
                start_new_session=True,
            )
        process = self._process
        assert process.stdin and process.stdout
        try:
            os.sched_setaffinity(process.pid, os.sched_getaffinity(0))  # off the pool's CPUs, as this thread is
            await process.stdin.send_all(worker.LENGTH.pack(len(job)))
            await process.stdin.send_all(job)
            (size_bytes,) = worker.LENGTH.unpack(await _read(process.stdout, worker.LENGTH.size))
            return pickle.loads(await _read(process.stdout, size_bytes))
        except (trio.BrokenResourceError, ProcessLookupError):
            if (status := await process.wait()) in (-signal.SIGPROF, -signal.SIGABRT):  # Rust aborts without memory
                return RequestError(worker.TOO_COSTLY)
            return EngineError(f"The process that prepares requests ended with status {status}. Try again.")

    async def _end_process(self) -> None:
        if process := self._process:
            assert process.stdio
            process.kill()
            await process.stdio.aclose()
            await process.wait()
