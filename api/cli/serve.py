"""`strata serve`, and `strata check`, which takes the same arguments and refuses whatever `serve` would."""

import argparse

import trio

from strata.api.cli.configure import configure
from strata.api.cli.server_log import ServerLog
from strata.api.embedded.start import NO_HOOKS, Hooks
from strata.api.http import server
from strata.api.http.access import Access
from strata.settings.fields import Service, items


def main(arguments: argparse.Namespace, hooks: Hooks | None) -> None:
    hooks = hooks or NO_HOOKS
    if arguments.command == "check" or arguments.check_model:
        from strata.api.cli.check import check  # here, so that a start does not wait for its imports

        configuration = configure(arguments)
        _access_of(configuration.service)
        check(configuration, hooks.gpus)
        return
    with ServerLog() as server_log:
        configuration = configure(arguments)
        server_log.copy_to(configuration.service.log)
        trio.run(server.serve, configuration, _access_of(configuration.service), hooks)


def _access_of(service: Service) -> Access:
    """Raises SetupError if the API key cannot be used."""
    return Access(service.api_key, [service.host, *items(service.allow_host)], items(service.allow_origin))
