"""How the verifier waits for the GPU, and what it makes of a fault."""

import trio

from strata.actors.messages import Failed
from strata.errors import EngineError
from strata.kernels import abi
from strata.kernels.devices.base import Device, DeviceError
from strata.runtime.backend import Backend

_FAULTS = {
    abi.FAULT_GPU_LATE: "the GPU did not answer in time",
    abi.FAULT_READ: "a row of the n-gram table could not be read from the drive",
}


async def until_idle(gpus: Backend | Device) -> None:
    """Returns once all compute streams are empty, or one device's. It polls, and the other actors run in between."""
    deadline = trio.current_time() + abi.DEADLINE_S
    while not gpus.is_idle():
        if trio.current_time() > deadline:
            raise DeviceError("a kernel that does not end")
        await trio.lowlevel.checkpoint()


async def recover_from_fault(backend: Backend) -> Failed:
    """Clears the back end's fault, and returns the message for it. The CPU pool must have ended its work already."""
    await until_idle(backend)  # Kernels that are still to run need the fault, or they would wait for the pool.
    failed = Failed(EngineError(f"The request failed: {_FAULTS[backend.fault]}."))
    backend.fault = abi.FAULT_NONE
    return failed
