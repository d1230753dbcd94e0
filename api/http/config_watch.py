"""Applies edits of the config to a running server."""

import trio

from strata.api.embedded.engine import Engine
from strata.errors import SetupError
from strata.settings.config_file import read_config
from strata.settings.sources import Layer

_LOOK_EVERY_S = 1


async def follow_config(engine: Engine) -> None:
    """Until it is cancelled. A pipe cannot be read twice, and is left alone."""
    path, seen = engine._configuration.path, None
    while path and not path.is_fifo():
        try:
            status = await trio.Path(path).stat()
            stamp: object = status.st_ino, status.st_size, status.st_ctime_ns
        except OSError as error:
            stamp = error.errno
        if stamp != seen:
            try:
                file: Layer | SetupError = await trio.to_thread.run_sync(read_config, path, abandon_on_cancel=True)
            except SetupError as error:
                file = error
            await engine._configure(engine._configuration.edited(file))
        seen = stamp
        await trio.sleep(_LOOK_EVERY_S)
    await trio.sleep_forever()
