"""Runs the vision tower's stages: on the first GPU in memory borrowed from the expert cache, or on the CPU pool."""

import ctypes
from typing import Any

import numpy as np

from strata.kernels import abi
from strata.kernels.devices.base import Copy, Device
from strata.kernels.devices.pool import Calls, Pool
from strata.kernels.sizes import round_up
from strata.kernels.system import PAGE_BYTES, AnonymousMemory
from strata.planning.blueprint import Blueprint
from strata.planning.memory import lay_out
from strata.program.tower import TOKEN_PATCHES, TowerStage
from strata.runtime.memory import AddressBook, ProgramMemory
from strata.scheduling.pictures import Rows
from strata.text.pictures import Pixels


class TowerRunner:
    """The tower's side of the back end, which owns it. It reads one picture at a time, and never waits.

    Call `begin`, then `start` for each stage and wait for the GPU or the pool, and at last `take_rows`. Only a
    picture whose stage has ended may be given up.
    """

    def __init__(self, blueprint: Blueprint, memory: ProgramMemory, device: Device | None, pool: Pool) -> None:
        program = blueprint.program
        assert program.tower
        self._tower = program.tower
        self._launches = blueprint.stages[0].prefill_launches if device else {}
        self._width = program.shape.width
        self._host = memory.host
        self._device = device
        self._pool = pool
        self._mailbox = memory.host[program.exchange.mailbox]
        self._pixels: Pixels = np.zeros((0, 0, abi.COLOURS), np.uint8)  # A queued copy may still read these.

        offsets, working_bytes = lay_out(self._tower.working)
        self._ram = None if device else AnonymousMemory(round_up(working_bytes, PAGE_BYTES))
        start = self._ram.address if self._ram else memory.arenas[0] + program.stages[0].sequences_bytes
        self._working = {buffer: start + offset for buffer, offset in offsets.items()}

        self._calls: list[Calls] = []
        self._uploads: list[list[Copy]] = []
        self._arguments: list[list[Any]] = []  # of each step, by stage
        for stage in self._tower.stages:
            if device:
                self._bind_to_device(stage, memory.on_devices[0], staging=start + working_bytes)
            else:
                self._bind_to_pool(stage)

    def _bind_to_device(self, stage: TowerStage, on_device: AddressBook, staging: int) -> None:
        """All stages' weights take turns with the staging, which follows the working buffers."""
        offsets, _ = lay_out(stage.weights)
        staged = {buffer: staging + offset for buffer, offset in offsets.items()}
        addresses = on_device | self._working | staged
        self._uploads.append([Copy(staged[buffer], self._host[buffer], buffer.size_bytes) for buffer in staged])
        self._arguments.append([step.pack(addresses.__getitem__) for step in stage.steps])

    def _bind_to_pool(self, stage: TowerStage) -> None:
        addresses = self._host | self._working
        self._calls.append(Calls(self._pool.instruction_set, stage.steps, addresses.__getitem__, by_ticket=False))
        self._arguments.append(self._calls[-1].arguments)

    @property
    def stages(self) -> int:
        return len(self._tower.stages)

    @property
    def _tokens(self) -> int:
        height, width, _ = self._pixels.shape
        return int(height * width // abi.PATCH_SIDE**2 // TOKEN_PATCHES)

    def begin(self, pixels: Pixels) -> None:
        """Takes a picture. With a GPU, the tower's range of the arena must be borrowed from now on."""
        assert pixels.nbytes <= self._tower.pixels.size_bytes
        self._pixels = np.ascontiguousarray(pixels)
        copy = Copy(self._working[self._tower.pixels], self._pixels.ctypes.data, pixels.nbytes)
        if self._device:
            self._device.copy_between_kernels(copy)
        else:
            ctypes.memmove(*copy)

    def start(self, index: int) -> None:
        """Starts a stage. No window may be in flight. It blocks while weights that are not page-locked are copied."""
        stage = self._tower.stages[index]
        rows = self._tokens * stage.rows_per_token
        for arguments in self._arguments[index]:
            arguments.span.count = rows
            if hasattr(arguments, "across"):
                arguments.across = self._pixels.shape[1] // abi.PATCH_SIDE
        if not self._device:
            self._pool.start(self._calls[index], self._mailbox)
            return
        for upload in self._uploads[index]:
            self._device.copy_between_kernels(upload)
        for step, arguments in zip(stage.steps, self._arguments[index], strict=True):
            for one in self._launches[step]:
                self._device.launch_kernel(one.launch, one.grid(rows), arguments)
        self._device.flush()

    def take_rows(self) -> Rows:
        """Returns the picture's rows once the last stage has ended, and gives back the working buffers' RAM."""
        address = self._working[self._tower.rows]
        size_bytes = self._tokens * self._width * np.dtype(np.float16).itemsize
        data = self._device.read(address, size_bytes) if self._device else ctypes.string_at(address, size_bytes)
        if self._ram:
            self._ram.discard(range(self._ram.size_bytes))
        return np.frombuffer(data, np.float16).reshape(self._tokens, self._width)
