"""Runs single steps on given arrays, on the CPU library or on a device."""

import contextlib

import attrs
import numpy as np

from strata.kernels import abi
from strata.kernels.devices.base import BoundLaunch
from strata.kernels.devices.pool import Calls, Pool, instruction_sets
from strata.kernels.launch.base import PrefillStep
from strata.kernels.steps import Buffer, Kind, Matrix
from strata.kernels.threads import never_cancelled
from strata.machine.folders import cache_folder
from support.devices import opener_of
from support.emulator import AMD_CARDS

OVERREAD_BYTES = 32  # Kernels may read this far past the end of a buffer.


class Arrays:
    """The buffers of a test, each a NumPy array, and a window in which each row is an output.

    Indexing it with a pointer gives that buffer's array.
    """

    def __init__(self, rows):
        self.rows = rows
        self._arrays = {}
        self.window = abi.Window(serial=1, rows=rows, outputs=rows)
        for row in range(min(rows, len(self.window.output))):  # A prefill step may have more.
            self.window.output[row] = abi.Output(row=row, choice=row)
        self.mailbox = self.add(bytes(abi.Mailbox()))

    def __getitem__(self, pointer):
        return self._arrays[pointer.buffer]

    def add(self, values):
        """Returns a pointer to a copy of an array, or of bytes."""
        values = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else np.asarray(values)
        return self.add_in_place(values.copy())

    def add_in_place(self, values):
        """Returns a pointer to the array itself."""
        buffer = Buffer(Kind.SCRATCH, values.nbytes)
        self._arrays[buffer] = values
        return buffer.at()

    def blank(self, *shape):
        """Returns a pointer to floats that are all NaN, so that a value which is never written shows."""
        return self.add(np.full(shape, np.nan, np.float32))

    def matrix(self, format, raw, rows, columns):
        codebook = self.add(format.codebook()) if format.codebook_bytes else None
        return Matrix(self.add(raw), codebook, format, rows, columns)

    def run(self, where, step, only=None, card=None):
        """Runs a step for all the rows. `where` is a device's name, or an instruction set of the CPU.

        On a device, `only` can name the one kernel of the step to run, and `card` another card whose launches to take.
        """
        if isinstance(step, PrefillStep):
            step = attrs.evolve(step, span=step.span or abi.Span(count=self.rows))
        else:
            step = attrs.evolve(step, window=self.add(bytes(self.window)))
        if hasattr(step, "handovers"):
            step = attrs.evolve(step, handovers=self.add(np.zeros(abi.MAX_ROWS, np.uint32)), mailbox=self.mailbox)
        if where in ("emulator", "gpu", *AMD_CARDS):
            with contextlib.closing(opener_of(where)()) as device:
                self._run_on_device(device, step, only, card or device.card)
        else:
            self._run_on_cpu(instruction_sets()[0] if where == "cpu" else where, step)

    def _run_on_cpu(self, instruction_set, step):
        calls = Calls(instruction_set, [step], lambda buffer: self._arrays[buffer].ctypes.data, by_ticket=False)
        with contextlib.closing(Pool(instruction_set, [0, 1])) as pool:
            pool.start(calls, self[self.mailbox].ctypes.data)
            pool.done.wait_blocking(timeout_s=60)
            assert pool.done.take()

    def _run_on_device(self, device, step, only, card):
        arrays = self._arrays
        addresses = {buffer: device.allocate(buffer.size_bytes + OVERREAD_BYTES) for buffer in arrays}
        device.queue_copies([(addresses[buffer], arrays[buffer].ctypes.data, buffer.size_bytes) for buffer in arrays])
        device.finish_copies()

        if isinstance(step, PrefillStep):  # A pass launches each kernel by itself.
            graphs = [[attrs.evolve(one.launch, grid=one.grid(self.rows))] for one in step.launches(card)]
        else:
            graphs = [[one for one in step.launches(self.rows, card) if only in (None, one.kernel.name)]]
        device.load_kernels([one for graph in graphs for one in graph], cache_folder() / "kernels", never_cancelled)
        arguments = step.pack(addresses.get)
        for graph in graphs:
            device.launch_graph(device.record_graph([BoundLaunch(one, arguments) for one in graph], overlap=False))
        while not device.is_idle():
            pass

        for buffer, values in arrays.items():
            written = device.read(addresses[buffer], buffer.size_bytes)
            values[...] = np.frombuffer(written, values.dtype).reshape(values.shape)
