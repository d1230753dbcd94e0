"""The folder of --conversation-dir: finds, reads and writes checkpoints there, and keeps it under its size cap.

Every method blocks, and is for a thread. Any number of threads and servers may use one folder. Writers take turns under
a lock, and write a manifest only after its blocks. Readers take no lock: they check all that they read, so a file that
is damaged or has just been removed only makes them fail.
"""

import bisect
import contextlib
import itertools
import os
import re
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from strata.errors import RequestError
from strata.kernels.system import make_private_folder, remove_file
from strata.kernels.system.file_lock import locked
from strata.kernels.system.whole_file import write_whole
from strata.kernels.threads import CancellationCheck, map_in_threads
from strata.runtime.conversation_format import VERSION, DamagedError, DiskCheckpoint, Layout, Manifest, digest_of
from strata.runtime.frame_lease import Frame, FrameLease
from strata.scheduling.prompt import Prompt

_READING_THREADS = 8  # An NVMe drive needs several reads at once, and one core hashes under 2 GB/s.
_LOCK_POLL_S = 0.02
_DIGEST_NAME = re.compile(r"[0-9a-f]{64}")
_SLOT_NAME = re.compile(r"\w[\w .,+=@-]*")
_MOST_SLOT_NAME_BYTES = 200


class FolderFullError(Exception):
    """What is to be written does not fit under the size cap, even if all that may be removed is."""


class Block(NamedTuple):
    """A frame of the prefix cache, and the digest of its bytes if that is known."""

    frame: Frame
    digest: bytes | None


@attrs.frozen(eq=False)
class RamCheckpoint:
    """A Checkpoint as a thread may see it while it is pinned."""

    prompt: Prompt
    base: int
    settled: int
    pages: tuple[Block, ...]
    state: tuple[Block, ...]


class Stored(NamedTuple):
    """A checkpoint, and the manifest file that has it."""

    path: Path
    checkpoint: DiskCheckpoint


def check_slot_name(name: object) -> str:
    """Returns the name of a saved slot. Raises RequestError for any that could reach outside the folder."""
    if not isinstance(name, str) or not _SLOT_NAME.fullmatch(name) or len(name.encode()) > _MOST_SLOT_NAME_BYTES:
        raise RequestError(
            f"filename must be a name without a folder, of up to {_MOST_SLOT_NAME_BYTES} bytes: a letter or a digit, "
            "and then also spaces and any of _.,+=@-."
        )
    return name


def size_of(manifests: Iterable[Manifest]) -> int:
    """Returns the bytes that these manifests and their blocks take together."""
    block_bytes: dict[bytes, int] = {}
    own_bytes = 0
    for manifest in manifests:
        block_bytes |= manifest.block_bytes
        own_bytes += manifest.size_bytes
    return own_bytes + sum(block_bytes.values())


def _remove(path: Path) -> None:
    """A file that stays, as one does on Windows while it is being read, is tried again by the next writer."""
    with contextlib.suppress(OSError):
        remove_file(path)


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (a Path for each of 40,000 blocks would hold up the decode loop)
    except FileNotFoundError:
        return []


class ConversationFolder:
    """One model's view of the folder, which may hold other models' files too. The ConversationStore owns it.

    Beside the checkpoints that RAM has of a conversation, the folder keeps up to `older_checkpoints` earlier ones.
    """

    def __init__(self, folder: Path, layout: Layout, cap_bytes: int, older_checkpoints: int) -> None:
        """Raises OSError if the folder cannot be made, or be made private."""
        self.path = folder / f"strata-v{VERSION}"
        self._blocks = self.path / "blocks"
        self._checkpoints = self.path / "checkpoints"
        self._slots = self.path / "slots"
        self._layout = layout
        self._cap_bytes = cap_bytes
        self._older_checkpoints = older_checkpoints
        self._known: dict[Path, Manifest] = {}  # This is only ever replaced, since threads share it.
        self._make_private()
        self._list_checkpoints()

    def _make_private(self) -> None:
        """The user's own folder may hold other things, so only a new one is closed to others."""
        if not self.path.parent.exists():
            make_private_folder(self.path.parent)
        make_private_folder(self.path)

    def _slot_path(self, name: str) -> Path:
        return self._slots / f"slot-{check_slot_name(name)}.manifest"  # The name alone could be a device's on Windows.

    # Reading

    def _list_checkpoints(self) -> dict[Path, Manifest]:
        """Returns the sound manifests of all models. One is named by its contents, so each is read only once."""
        known = self._known
        listed = {}
        for name in filter(_DIGEST_NAME.fullmatch, _names_in(self._checkpoints)):
            path = self._checkpoints / name
            with contextlib.suppress(OSError, DamagedError):
                listed[path] = known.get(path) or Manifest.decode(path.read_bytes())
        self._known = listed
        return listed

    def _own(self, manifests: dict[Path, Manifest]) -> Iterator[Stored]:
        for path, manifest in manifests.items():
            if manifest.layout == self._layout:
                yield Stored(path, manifest.checkpoints[0])

    def find(self, prompt: Prompt, beyond: int) -> Stored | None:
        """Returns the checkpoint that serves a prompt best, if that is past the position `beyond`. Raises OSError."""
        own = list(self._own(self._list_checkpoints()))
        positions = [stored.checkpoint.resumes_at(prompt) for stored in own]
        best = max(positions, default=0)
        if best <= beyond:
            return None
        equals = [stored for stored, position in zip(own, positions, strict=True) if position == best]
        path, checkpoint = max(equals, key=lambda stored: _used_at(stored.path))  # the latest, as in RAM
        return Stored(path, checkpoint.up_to(best))

    def open_slot(self, name: str) -> tuple[Path, Manifest]:
        """Returns a saved slot's manifest. Raises RequestError if this model has none of that name."""
        path = self._slot_path(name)
        try:
            manifest = Manifest.decode(path.read_bytes())
        except FileNotFoundError:
            raise RequestError("No slot was saved under this filename.") from None
        if manifest.layout != self._layout:
            raise RequestError("This slot was saved by another model, or with another --kv, --device or draft layer.")
        return path, manifest

    def read(self, manifest: Path, blocks: Sequence[Block], lease: FrameLease, check: CancellationCheck) -> None:
        """Fills frames with blocks of this manifest. Raises OSError or DamagedError, and then removes what is bad.

        It reads on past a bad block, because a writer takes each block that is left for sound.
        """
        errors = map_in_threads(lambda block: self._read_block(block, lease), blocks, _READING_THREADS, check)
        if error := next(filter(None, errors), None):
            if manifest.parent == self._checkpoints:
                _remove(manifest)
            raise error
        with contextlib.suppress(OSError):
            os.utime(manifest)

    def _read_block(self, block: Block, lease: FrameLease) -> OSError | DamagedError | None:
        """Returns the error, if there is one."""
        assert block.digest
        path = self._blocks / block.digest.hex()
        try:
            data = path.read_bytes()
            if digest_of(data) != block.digest or len(data) != lease.size_of(block.frame):
                raise DamagedError("a block's checksum is wrong")
        except (OSError, DamagedError) as error:
            _remove(path)
            return error
        lease.write(block.frame, data)
        return None

    # Writing

    def write(
        self, checkpoints: Sequence[RamCheckpoint], slot_name: str | None, lease: FrameLease, check: CancellationCheck
    ) -> Manifest:
        """Stores a conversation's checkpoints, the latest last, and returns them with their digests.

        With a name they become a saved slot, which is never removed to make room. Raises OSError or FolderFullError.
        """
        hashed, frames = _hash(checkpoints, lease)
        whole = Manifest(self._layout, hashed)
        if slot_name:
            new = {self._slot_path(slot_name): whole}
        else:
            singles = [Manifest(self._layout, (checkpoint,)) for checkpoint in hashed]
            new = {self._checkpoints / digest_of(single.encode()).hex(): single for single in singles}

        with self._locked(check):
            slots = self._list_slots()
            old = {path: manifest for path, manifest in self._list_checkpoints().items() if path not in new}
            superseded = set() if slot_name else self._superseded(old, hashed)
            new = self._what_fits(new, slots)
            kept = self._make_room(old, superseded, [*(slots | new).values()])
            self._remove_all_but(kept.keys() | new.keys(), [*kept.values(), *new.values(), *slots.values()])
            try:
                self._write_files(new, frames, lease)
                for path in superseded:
                    _remove(path)
            finally:  # This also frees what a write has left that failed on a full disk.
                present = self._list_checkpoints() | self._list_slots()
                self._remove_all_but(present.keys(), present.values())
        return whole

    def forget(self, prompt: Prompt, check: CancellationCheck) -> None:
        """Removes every checkpoint that this prompt could resume from. Raises OSError."""
        with self._locked(check):
            for path, checkpoint in self._own(self._list_checkpoints()):
                if checkpoint.resumes_at(prompt):
                    _remove(path)

    @contextlib.contextmanager
    def _locked(self, check: CancellationCheck) -> Iterator[None]:
        def wait() -> None:
            check()
            time.sleep(_LOCK_POLL_S)

        self._make_private()  # The user may have deleted it.
        with locked(self.path / "lock", wait):
            yield

    def _list_slots(self) -> dict[Path, Manifest]:
        listed = {}
        for path in self._slots.glob("slot-*.manifest"):
            with contextlib.suppress(DamagedError, FileNotFoundError):
                listed[path] = Manifest.decode(path.read_bytes())
        return listed

    def _superseded(self, old: dict[Path, Manifest], new: Sequence[DiskCheckpoint]) -> set[Path]:
        """Returns the checkpoints that a conversation has left behind, by the rules of the prefix cache in RAM.

        Those are the replies that it did not go on from, and the earlier turns that lie closest to one before them.
        """
        tip = new[-1].prompt
        line = [one for one in self._own(old) if one.checkpoint.prompt.shared_length(tip) >= one.checkpoint.settled]
        ancestors = [stored for stored in line if stored.checkpoint.resumes_at(tip)]
        while len(ancestors) > self._older_checkpoints:
            positions = sorted(
                [0, *(stored.checkpoint.position for stored in ancestors), *(one.position for one in new)]
            )
            gaps = {later: later - earlier for earlier, later in itertools.pairwise(positions)}
            ancestors.remove(min(ancestors, key=lambda stored: gaps[stored.checkpoint.position]))
        return {stored.path for stored in line if stored not in ancestors}

    def _what_fits(self, new: dict[Path, Manifest], slots: dict[Path, Manifest]) -> dict[Path, Manifest]:
        """Returns as many of the latest new manifests as fit beside the saved slots."""
        for first in range(len(new)):
            latest = dict(list(new.items())[first:])
            if size_of((slots | latest).values()) <= self._cap_bytes:
                return latest
        raise FolderFullError("it does not fit under --conversation-dir-mib")

    def _make_room(
        self, old: dict[Path, Manifest], superseded: set[Path], fixed: list[Manifest]
    ) -> dict[Path, Manifest]:
        """Returns the old manifests that can stay beside `fixed`. The superseded go first, then the least recent."""

        def fit(paths: Iterable[Path]) -> bool:
            return size_of([*fixed, *(old[path] for path in paths)]) <= self._cap_bytes

        if fit(old):
            return old
        by_worth = sorted(old, key=lambda path: (path not in superseded, _used_at(path)))
        evicted = bisect.bisect_left(range(len(by_worth)), True, key=lambda count: fit(by_worth[count:]))
        return {path: old[path] for path in by_worth[evicted:]}

    def _remove_all_but(self, paths: Container[Path], manifests: Iterable[Manifest]) -> None:
        """Removes the checkpoints at other paths, damaged ones included, and the blocks that no manifest names."""
        for name in filter(_DIGEST_NAME.fullmatch, _names_in(self._checkpoints)):
            path = self._checkpoints / name
            if path not in paths:
                _remove(path)
        needed: set[bytes] = set()
        for manifest in manifests:
            needed.update(manifest.block_bytes)
        for name in filter(_DIGEST_NAME.fullmatch, _names_in(self._blocks)):
            if bytes.fromhex(name) not in needed:
                _remove(self._blocks / name)

    def _write_files(self, new: dict[Path, Manifest], frames: dict[bytes, Frame], lease: FrameLease) -> None:
        """Writes the blocks that are missing, and every manifest, which marks one that was there as used."""
        present = set(_names_in(self._blocks))
        for path, manifest in new.items():
            for digest in manifest.block_bytes:
                if digest.hex() not in present:
                    write_whole(self._blocks / digest.hex(), lease.read(frames[digest]))
                    present.add(digest.hex())
            write_whole(path, manifest.encode())


def _used_at(path: Path) -> int:
    """Returns when a manifest was last written or restored, or 0 if it has just been removed."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def _hash(
    checkpoints: Sequence[RamCheckpoint], lease: FrameLease
) -> tuple[tuple[DiskCheckpoint, ...], dict[bytes, Frame]]:
    """Returns the checkpoints with a digest for each block, and for each digest a frame that has those bytes."""
    digests: dict[Frame, bytes] = {}

    def digests_of(blocks: Iterable[Block]) -> tuple[bytes, ...]:
        for frame, digest in blocks:
            if frame not in digests:
                digests[frame] = digest or digest_of(lease.read(frame))
        return tuple(digests[block.frame] for block in blocks)

    hashed = tuple(
        DiskCheckpoint(one.prompt, one.base, one.settled, digests_of(one.pages), digests_of(one.state))
        for one in checkpoints
    )
    return hashed, {digest: frame for frame, digest in digests.items()}
