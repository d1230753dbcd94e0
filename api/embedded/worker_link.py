"""The engine's end of the worker process (worker.py): it starts the process, sends it jobs and replaces it."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import attrs
import trio

from strata.api.embedded import worker
from strata.api.embedded.portal import STOPPED
from strata.errors import EngineError, RequestError, StrataError
from strata.kernels import system
from strata.text.messages import TOO_DEEP
from strata.text.preparer import Preparer

T = TypeVar("T")
P = ParamSpec("P")
_READ_BYTES = 1 << 18  # at a time, so that a large result does not hold up the decode loop


@attrs.define
class _Job:
    """One call of a function in the worker. Its caller waits for `is_done`, and then reads `result`."""

    pickled: bytes
    result: Any = attrs.Factory(lambda: EngineError(STOPPED))
    is_done: trio.Event = attrs.Factory(trio.Event)


async def _send_message(stream: trio.abc.SendStream, message: bytes) -> None:
    await stream.send_all(worker.LENGTH.pack(len(message)))
    await stream.send_all(message)


async def _receive_exactly(stream: trio.abc.ReceiveStream, size_bytes: int) -> bytearray:
    data = bytearray()
    while len(data) < size_bytes:
        more = await stream.receive_some(min(size_bytes - len(data), _READ_BYTES))
        if not more:
            raise trio.BrokenResourceError
        data += more
    return data


async def _receive_message(stream: trio.abc.ReceiveStream) -> bytearray:
    (size_bytes,) = worker.LENGTH.unpack(await _receive_exactly(stream, worker.LENGTH.size))
    return await _receive_exactly(stream, size_bytes)


class WorkerLink:
    """Runs jobs in the worker, one at a time and in the order of their calls. It is used on the engine's loop only.

    The task in `run` owns the process. The first job starts one, and so does the first after a process has ended.
    """

    def __init__(self, setup: worker.Setup) -> None:
        self._pickled_setup = pickle.dumps(setup)  # now, since with a large vocabulary this would stall a window
        self._context = setup.max_context
        # The channel holds nothing, so a job whose caller stops waiting is never seen by the worker.
        self._sender, self._jobs = trio.open_memory_channel[_Job](0)
        self._process: trio.Process | None = None

    async def call(self, function: Callable[Concatenate[Preparer, P], T], *arguments: P.args, **_: P.kwargs) -> T:
        """Returns `function(preparer, *arguments)` as the worker computes it, or raises the job's StrataError.

        Cancellation drops a job that still waits. One that has begun runs out, within the worker's time limit.
        """
        try:
            job = _Job(pickle.dumps((function, arguments)))
        except RecursionError:
            raise RequestError(TOO_DEEP) from None
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise RequestError(f"A request may hold only what JSON can: {error}.") from None
        try:
            await self._sender.send(job)
        except trio.BrokenResourceError:
            raise EngineError(STOPPED) from None
        await job.is_done.wait()
        if isinstance(job.result, StrataError):
            raise job.result
        result: T = job.result
        return result

    async def run(self) -> None:
        """Serves the calls until it is cancelled. That ends the process, and fails the calls that are left."""
        try:
            with self._jobs:
                while True:
                    await self._complete(await self._jobs.receive())
        finally:
            with trio.CancelScope(shield=True):
                await self._end_process()

    async def _complete(self, job: _Job) -> None:
        """Gives the job its result. Whatever goes wrong with the process fails this job alone."""
        try:
            job.result = await self._exchange(job.pickled)
        except Exception as error:  # such as a lack of file descriptors or of memory for a new process
            job.result = EngineError(f"The process that prepares requests could not be used: {error}. Try again.")
            await self._end_process()
        finally:
            job.is_done.set()

    async def _exchange(self, job: bytes) -> Any:
        """Sends a job to a living process, and returns the answer, which is a StrataError if the process ends."""
        process = self._process
        messages = [job]
        if process is None or process.returncode is not None:
            process = await self._start_process()
            messages = [self._pickled_setup, job]
        assert process.stdin and process.stdout
        try:
            for message in messages:
                await _send_message(process.stdin, message)
            return pickle.loads(await _receive_message(process.stdout))
        except trio.BrokenResourceError:
            status = await process.wait()
        if system.ended_at_a_limit(status):
            return worker.too_costly(self._context)
        return EngineError(f"The process that prepares requests ended with status {status}. Try again.")

    async def _start_process(self) -> trio.Process:
        await self._end_process()
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        options: dict[str, Any] = {**system.DETACHED_PROCESS_OPTIONS, "env": os.environ | variables}
        self._process = await trio.lowlevel.open_process(
            [sys.executable, "-P", "-m", worker.__name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
        )
        return self._process

    async def _end_process(self) -> None:
        if process := self._process:
            assert process.stdio
            process.kill()
            await process.stdio.aclose()
            await process.wait()
            self._process = None
