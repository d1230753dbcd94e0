"""Reads from one Hugging Face repo: its list of files with their checksums, and ranges of their bytes.

huggingface_hub provides the listing, the addresses, the token, the offline mode and the HTTP session. Its downloader
is not used, because that discards a partial file when the process ends, and without Xet refuses a file over 50 GB.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import attrs
import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from strata.files.retries import Retries, http
from strata.kernels.sizes import GIB, MIB

log = logging.getLogger(__name__)

# What a request raises when the hub refuses it, or cannot be reached.
HUB_ERRORS: tuple[type[Exception], ...] = (http.HTTPError, HFValidationError)

_TRANSFER_RETRIES = 10  # their waits last three minutes, which outlasts a router's restart
_LISTING_RETRIES = 3  # few, because newer versions of huggingface_hub retry within each try
_SILENCE_TIMEOUT_S = 60
_VERSION_DIGITS = 16
_HASHED_PIECE_BYTES = MIB  # small enough that a cancellation is noticed at once
_QUICKLY_HASHED_BYTES = GIB  # A larger file takes long enough for users to wonder.


@attrs.frozen
class RemoteFile:
    """A file in a repo, as the hub lists it."""

    path: str  # within the repo
    size_bytes: int
    checksum: str  # in hexadecimal
    is_lfs: bool  # every large file is

    def new_digest(self) -> "hashlib._Hash":
        """Returns a hash that equals `checksum` once it has been given the file's bytes."""
        if self.is_lfs:
            return hashlib.sha256()
        return hashlib.sha1(b"blob %d\0" % self.size_bytes, usedforsecurity=False)  # as git names a file


@attrs.frozen
class Revision:
    """The state of a file that a download sticks to, even if the repo changes meanwhile."""

    commit: str | None  # None if a mirror does not say
    version: str  # changes only when the file's bytes do


class Repo:
    """One repo on the hub, for the length of one fetch. Every method blocks, and raises HUB_ERRORS or OSError.

    `check_cancelled` is called between the pieces of any long work, and stops that work by raising.
    """

    def __init__(self, name: str, check_cancelled: Callable[[], None]) -> None:
        self.name = name
        self.check_cancelled = check_cancelled
        # A machine that has no network should hear so at once, and this is the first request.
        retries = Retries(f"listing {name}", _LISTING_RETRIES, check_cancelled, waits_for_network=False)
        self.files = retries.call(self._list_files)

    def revision_of(self, file: RemoteFile) -> Revision:
        """Asks the hub for a file's present revision."""
        retries = Retries(f"asking for {file.path}", _TRANSFER_RETRIES, self.check_cancelled)
        return retries.call(lambda: self._ask_revision(file))

    def read(self, file: RemoteFile, start: int, end: int, commit: str | None = None) -> Iterator[bytes]:
        """Yields a file's bytes from `start` up to `end` as they come, and resumes where a connection breaks off.

        The count of retries starts anew whenever bytes come, so a long download survives any number of breaks.
        """
        retries = Retries(f"downloading {file.path}", _TRANSFER_RETRIES, self.check_cancelled)
        position = start
        while position < end:
            self.check_cancelled()
            try:
                for piece in _read_once(self._url(file, commit), position, end):
                    self.check_cancelled()
                    position += len(piece)
                    retries.reset()
                    yield piece
            except http.HTTPError as error:
                retries.wait_or_raise(error)

    def is_copy(self, file: RemoteFile, path: Path) -> bool:
        """Tells whether `path` holds exactly the bytes of `file`. It hashes the file if the size is right."""
        if not os.access(path, os.R_OK) or not path.is_file() or path.stat().st_size != file.size_bytes:
            return False
        if file.size_bytes > _QUICKLY_HASHED_BYTES:
            log.info("comparing %s with the hub's checksum", path)
        with path.open("rb") as stored:
            return self.digest_of(stored, file).hexdigest() == file.checksum

    def digest_of(self, stored: BinaryIO, file: RemoteFile) -> "hashlib._Hash":
        """Hashes all of `stored` in the way that the hub hashes `file`, and leaves `stored` positioned at its end."""
        digest = file.new_digest()
        stored.seek(0)
        while piece := stored.read(_HASHED_PIECE_BYTES):
            self.check_cancelled()
            digest.update(piece)
        return digest

    def _list_files(self) -> dict[str, RemoteFile]:
        return {
            entry.path: RemoteFile(
                path=entry.path,
                size_bytes=entry.size,
                checksum=entry.lfs.sha256 if entry.lfs else entry.blob_id,
                is_lfs=entry.lfs is not None,
            )
            for entry in huggingface_hub.HfApi().list_repo_tree(self.name, recursive=True)
            if isinstance(entry, RepoFile)
        }

    def _ask_revision(self, file: RemoteFile) -> Revision:
        response = huggingface_hub.get_session().head(
            self._url(file, commit=None), headers=_headers(), follow_redirects=True, timeout=_SILENCE_TIMEOUT_S
        )
        hf_raise_for_status(response)
        from_hub = response.history[0] if response.history else response  # the hub redirects to a CDN
        # The names of stored partial files contain the version, so its formula must not change.
        version = hashlib.sha256(f"{response.headers.get('ETag')} {file.size_bytes}".encode()).hexdigest()
        return Revision(commit=from_hub.headers.get("X-Repo-Commit"), version=version[:_VERSION_DIGITS])

    def _url(self, file: RemoteFile, commit: str | None) -> str:
        return huggingface_hub.hf_hub_url(self.name, file.path, revision=commit)


def _read_once(url: str, start: int, end: int) -> Iterator[bytes]:
    """Yields a range from one response, in pieces that are never empty. Raises HTTPError if it ends early."""
    headers = _headers() | {"Range": f"bytes={start}-{end - 1}"}
    session = huggingface_hub.get_session()
    with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=_SILENCE_TIMEOUT_S) as response:
        if response.is_error:
            response.read()  # the hub explains itself in the body
        hf_raise_for_status(response)
        # A proxy may ignore the range, and send the whole file.
        position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for received in response.iter_bytes():
            piece = received[max(start - position, 0) : end - position]
            position += len(received)
            if piece:
                yield piece
            if position >= end:
                return
    raise http.RemoteProtocolError(f"the response ended at byte {position:,} of {end:,}")


def _headers() -> dict[str, str]:
    """Returns the user's token, among others. Compression is off, so that ranges count the file's own bytes."""
    return build_hf_headers(headers={"Accept-Encoding": "identity"})
