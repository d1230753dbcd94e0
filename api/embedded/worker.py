"""The worker: the process that parses, renders and tokenizes requests. worker_link.py is the engine's end.

A thread would hold the GIL against the decode loop, and could not be stopped when a template or a schema runs away.

Messages cross the standard streams as pickles, each after its length. The first is a `Setup`, and gets no answer. Each
further one is a job, a function with its arguments, and is answered with the function's result or a StrataError. The
process ends when its input does, or when a job goes over a limit.
"""

import functools
import gc
import os
import pickle
import struct
import sys
import traceback
from typing import BinaryIO

import attrs

from strata.errors import EngineError, RequestError, StrataError
from strata.files.shards import ModelFiles
from strata.kernels import system
from strata.kernels.sizes import GIB, ceil_div
from strata.text.constraint import compile_grammar, index_vocabulary
from strata.text.messages import TOO_DEEP
from strata.text.preparer import Prepared, Preparer

LENGTH = struct.Struct("<Q")
MAX_EXTRA_BYTES = 2 * GIB  # beyond what the idle worker maps
# A job has this much CPU time for each part of the context, rounded up. A fast core tokenizes a part in about 1 s.
_CPU_S_PER_PART = 5
_PART_TOKENS = 262_144
_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # a long conversation is tens of thousands of objects, and no garbage

_cached_index = functools.cache(index_vocabulary)


@attrs.frozen
class Setup:
    """All that a worker knows of the model. It opens no file, so what happens to the model's files cannot affect it."""

    files: ModelFiles
    max_context: int
    picture_tokens: int
    cpus: set[int]  # for the worker to run on


def most_cpu_s(context: int) -> int:
    """Returns the CPU time that one job may take."""
    return _CPU_S_PER_PART * ceil_div(context, _PART_TOKENS)


def too_costly(context: int) -> RequestError:
    """Returns the error of a job that has gone over a limit."""
    return RequestError(
        "Rendering and tokenizing this request, compiling its schemas or decoding one of its pictures "
        f"takes more than {most_cpu_s(context)} s or {MAX_EXTRA_BYTES // GIB} GiB."
    )


def start_up(preparer: Preparer) -> None:
    """This job does nothing, and so returns once the worker is ready for others."""


def _try_grammar(preparer: Preparer, result: object) -> None:
    """Compiles the grammar of a job's result, if it has one. Raises RequestError if the grammar cannot be enforced.

    A compiled grammar cannot be sent to another process, so the engine compiles it again, in a thread that nothing can
    stop. This trial, as part of the job, makes sure that it is cheap enough for that.
    """
    prepared = getattr(result, "prepared", result)  # an HTTP exchange carries its request
    if isinstance(prepared, Prepared) and prepared.grammar:
        with system.cpu_time_not_counted():  # indexing happens once, and is not this request's cost
            index = _cached_index(preparer.tokenizer)
        compile_grammar(index, prepared.grammar)


def _read_message(stream: BinaryIO) -> bytes | None:
    """Returns the next pickle, or None at the end of the stream."""
    head = stream.read(LENGTH.size)
    if len(head) < LENGTH.size:
        return None
    (size_bytes,) = LENGTH.unpack(head)
    message = stream.read(size_bytes)
    return message if len(message) == size_bytes else None


def _answer(preparer: Preparer, job: bytes, context: int) -> bytes:
    """Runs a pickled job, and returns the pickle of its result or of the error that its caller is to raise."""
    try:
        function, arguments = pickle.loads(job)
        result = function(preparer, *arguments)
        _try_grammar(preparer, result)
        return pickle.dumps(result)
    except StrataError as error:
        return pickle.dumps(error)
    except RecursionError:
        return pickle.dumps(RequestError(TOO_DEEP))
    except MemoryError:
        return pickle.dumps(too_costly(context))
    except Exception as error:
        traceback.print_tb(error.__traceback__)  # without its message, which may quote the prompt
        return pickle.dumps(EngineError(f"The request could not be prepared: {type(error).__name__}."))


def main() -> None:
    jobs = sys.stdin.buffer
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints must not get among the results

    if (message := _read_message(jobs)) is None:
        return
    setup: Setup = pickle.loads(message)
    system.become_helper(setup.cpus)
    context = setup.max_context
    preparer = Preparer(setup.files, context, setup.picture_tokens)
    del message, setup  # the header's vocabulary is large, and the tokenizer has its own copy
    system.limit_memory_growth(MAX_EXTRA_BYTES)
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    while (job := _read_message(jobs)) is not None:
        system.end_after_cpu_time(most_cpu_s(context))
        result = _answer(preparer, job, context)
        results.write(LENGTH.pack(len(result)) + result)
        results.flush()


if __name__ == "__main__":
    main()
