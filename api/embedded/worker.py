"""The process that parses, renders and tokenizes requests.

A thread would hold the GIL against the decode loop, and could not be stopped when a template runs away. Jobs and their
results cross the standard streams as pickles, each after its length. The process ends when its input does.
"""

import gc
import os
import pickle
import resource
import signal
import struct
import sys
import traceback
from pathlib import Path

from strata.errors import EngineError, RequestError, StrataError
from strata.text.messages import TOO_DEEP
from strata.text.preparer import Preparer

LENGTH = struct.Struct("<Q")
MAX_CPU_S, MAX_EXTRA_BYTES = 5, 2 << 30  # for one job
TOO_COSTLY = f"Rendering and tokenizing this request takes more than {MAX_CPU_S} s or {MAX_EXTRA_BYTES >> 30} GiB."


def _answer(preparer: Preparer, job: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(job)
        return pickle.dumps(function(preparer, *arguments))
    except StrataError as error:
        return pickle.dumps(error)
    except (RecursionError, MemoryError) as error:
        return pickle.dumps(RequestError(TOO_DEEP if isinstance(error, RecursionError) else TOO_COSTLY))
    except Exception as error:
        traceback.print_tb(error.__traceback__)  # without its message, which may quote the prompt
        return pickle.dumps(EngineError(f"The request could not be prepared: {type(error).__name__}."))


def main(model: str, context: str) -> None:
    os.nice(5)
    jobs, results = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not get among the results
    preparer = Preparer(Path(model), int(context))
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    if (hard := resource.getrlimit(resource.RLIMIT_AS)[1]) == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + MAX_EXTRA_BYTES, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    gc.freeze()
    gc.set_threshold(100_000)  # a long conversation is tens of thousands of objects, and no garbage
    while head := jobs.read(LENGTH.size):
        job = jobs.read(*LENGTH.unpack(head))
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)  # its signal ends the process, even inside a C function
        result = _answer(preparer, job)
        results.write(LENGTH.pack(len(result)) + result)
        results.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
