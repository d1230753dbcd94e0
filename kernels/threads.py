"""Blocking work that can be cancelled between its parts, such as compiling kernels and locking experts."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Raises if the work is no longer wanted. In a thread that trio started, this is `trio.from_thread.check_cancelled`.
CancellationCheck = Callable[[], None]

_CHECK_INTERVAL_S = 0.05


def never_cancelled() -> None:
    """Is the CancellationCheck of a caller that always waits for the end."""


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, check_cancelled: CancellationCheck
) -> list[Result]:
    """Returns the function's result for each item, in order.

    On cancellation or an error, the calls that have begun are waited for, and the others never begin.
    """
    check_cancelled()
    executor = ThreadPoolExecutor(threads)
    try:
        results = []
        for future in [executor.submit(function, item) for item in items]:
            check_cancelled()
            while not wait([future], _CHECK_INTERVAL_S).done:
                check_cancelled()
            results.append(future.result())
        return results
    finally:
        executor.shutdown(cancel_futures=True)


@contextlib.contextmanager
def meanwhile(function: Callable[[Item], None], items: Iterable[Item], threads: int) -> Iterator[None]:
    """Calls a function on each item in the background, for as long as the block lasts.

    At the block's end, the calls that have begun are waited for, and the others never begin. Errors are ignored. So
    this suits only work that saves time, and that nothing depends on.
    """
    executor = ThreadPoolExecutor(threads)
    try:
        for item in items:
            executor.submit(function, item)
        yield
    finally:
        executor.shutdown(cancel_futures=True)
