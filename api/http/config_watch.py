"""Applies edits of the config file to a running server."""

from pathlib import Path

import trio

from strata.api.embedded.engine import Engine
from strata.errors import SetupError
from strata.settings.config_file import read_config
from strata.settings.sources import Layer

_POLL_INTERVAL_S = 1


async def _version_of(path: Path) -> object:
    """Returns a value that changes whenever the file is written, replaced, removed or made readable."""
    try:
        status = await trio.Path(path).stat()
    except OSError as error:
        return error.errno
    # On Windows, st_ctime is the time of creation.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


async def _read(path: Path) -> Layer | SetupError:
    """Returns the file's settings, or the error that says why it has none."""
    try:
        return await trio.to_thread.run_sync(read_config, path, abandon_on_cancel=True)
    except SetupError as error:
        return error


async def follow_config(engine: Engine) -> None:
    """Gives the engine each new version of its config file, until it is cancelled."""
    path = engine.configuration.path
    if path is None or path.is_fifo():  # a pipe cannot be read twice
        await trio.sleep_forever()
    applied_version = None
    while True:
        version = await _version_of(path)
        if version != applied_version:
            file = await _read(path)
            engine.configure(engine.configuration.edited(file))
            applied_version = version
        await trio.sleep(_POLL_INTERVAL_S)
