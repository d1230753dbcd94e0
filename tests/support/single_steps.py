"""Runs single steps on given arrays, on the CPU library or on a device."""

import contextlib
import ctypes
import select

import attrs
import numpy as np

from strata.kernels.abi import C
from strata.kernels.devices import cuda as driver
from strata.kernels.devices import pool as native
from strata.kernels.launch.decode import launches
from strata.kernels.launch.prefill import prompt_launches
from strata.kernels.steps import Buffer, Kind, Matrix, Step
from strata.machine.folders import cache_folder


class Arrays:
    def __init__(self, rows):
        self.rows, self.arrays = rows, {}
        self.window = C.Window(serial=1, rows=rows, outputs=rows)
        for row in range(rows):
            self.window.output[row] = row, row
        self.mailbox = self.add(bytes(C.Mailbox()))

    def add(self, values):
        values = np.frombuffer(values, np.uint8) if isinstance(values, bytes) else np.asarray(values)
        buffer = Buffer(Kind.SCRATCH, values.nbytes)
        self.arrays[buffer] = values.copy()
        return buffer.at()

    def blank(self, *shape):
        return self.add(np.full(shape, np.nan, np.float32))

    def matrix(self, format, raw, rows, columns):
        return Matrix(
            self.add(raw), self.add(format.codebook()) if format.codebook_bytes else None, format, rows, columns
        )

    def __getitem__(self, pointer):
        return self.arrays[pointer.buffer]

    def run(self, where, name, struct, /, only=None, **fields):
        """`where` is "cuda", or "cpu", or an instruction set. `only` names the one kernel of the step to run."""
        rows = (
            {"span": C.Span(count=self.rows)} if hasattr(struct, "span") else {"window": self.add(bytes(self.window))}
        )
        step = Step(name, struct, rows | fields)
        if where == "cuda":
            return self._run_on_device(step, only)
        where = native.instruction_sets()[0] if where == "cpu" else where
        calls = native.Calls(where, [step], lambda buffer: self.arrays[buffer].ctypes.data, serving=False)
        with contextlib.closing(native.Pool(where, [0, 1])) as pool:
            pool.start(calls, ctypes.addressof(self.window), self[self.mailbox].ctypes.data)
            assert select.select([pool.done_fd], [], [], 60)[0]
        return None

    def _run_on_device(self, step, only):
        with contextlib.closing(driver.Device()) as device:
            addresses = {buffer: device.allocate(buffer.size_bytes + 32) for buffer in self.arrays}
            device.copy_ahead([(addresses[b], values.ctypes.data, b.size_bytes) for b, values in self.arrays.items()])
            device.finish_copies()
            if step["span"]:
                own = [
                    attrs.evolve(one.launch, grid=one.grid(self.rows)) for one in prompt_launches(step, 0, device.card)
                ]
            else:
                own = [one for one in launches(step, self.rows, device.card) if only in (None, one.kernel.name)]
            device.load(own, cache_folder() / "kernels")
            arguments = step.pack(addresses.get)
            for together in [[launch] for launch in own] if step["span"] else [own]:  # a pass has no graphs
                device.launch(device.record([(launch, arguments) for launch in together], overlap=False))
            while not device.is_idle():
                pass
            for buffer, values in self.arrays.items():
                values[...] = np.frombuffer(device.read(addresses[buffer], buffer.size_bytes), values.dtype).reshape(
                    values.shape
                )
