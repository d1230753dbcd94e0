"""Runs single steps on given arrays, on the CPU library or on a device."""

import contextlib

import attrs
import numpy as np

from strata.kernels import abi
from strata.kernels.devices import pool as native
from strata.kernels.devices.base import BoundLaunch
from strata.kernels.launch.decode import launches
from strata.kernels.launch.prefill import prefill_launches
from strata.kernels.steps import Buffer, Kind, Matrix, Step
from strata.kernels.threads import never_cancelled
from strata.machine.folders import cache_folder
from support.devices import opener_of


class Arrays:
    def __init__(self, rows):
        self.rows, self.arrays = rows, {}
        self.window = abi.Window(serial=1, rows=rows, outputs=rows)
        for row in range(rows):
            self.window.output[row] = row, row
        self.mailbox = self.add(bytes(abi.Mailbox()))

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
        """`where` is a device, or an instruction set. `only` names the one kernel of the step to run."""
        rows = (
            {"span": abi.Span(count=self.rows)} if hasattr(struct, "span") else {"window": self.add(bytes(self.window))}
        )
        step = Step(name, struct, rows | fields)
        if where in ("emulator", "gpu"):
            return self._run_on_device(where, step, only)
        where = native.instruction_sets()[0] if where == "cpu" else where
        calls = native.Calls(where, [step], lambda buffer: self.arrays[buffer].ctypes.data, by_ticket=False)
        with contextlib.closing(native.Pool(where, [0, 1])) as pool:
            pool.start(calls, self[self.mailbox].ctypes.data)
            pool.done.wait_blocking(timeout_s=60)
            assert pool.done.take()
        return None

    def _run_on_device(self, where, step, only):
        with contextlib.closing(opener_of(where)()) as device:
            addresses = {buffer: device.allocate(buffer.size_bytes + 32) for buffer in self.arrays}
            device.queue_copies([(addresses[b], values.ctypes.data, b.size_bytes) for b, values in self.arrays.items()])
            device.finish_copies()
            if step["span"]:
                own = [
                    attrs.evolve(one.launch, grid=one.grid(self.rows)) for one in prefill_launches(step, 0, device.card)
                ]
            else:
                own = [one for one in launches(step, self.rows, device.card) if only in (None, one.kernel.name)]
            device.load_kernels(own, cache_folder() / "kernels", never_cancelled)
            arguments = step.pack(addresses.get)
            for together in [[launch] for launch in own] if step["span"] else [own]:  # a pass has no graphs
                device.launch_graph(
                    device.record_graph([BoundLaunch(launch, arguments) for launch in together], overlap=False)
                )
            while not device.is_idle():
                pass
            for buffer, values in self.arrays.items():
                values[...] = np.frombuffer(device.read(addresses[buffer], buffer.size_bytes), values.dtype).reshape(
                    values.shape
                )
