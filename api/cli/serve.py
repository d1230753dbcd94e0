"""`strata serve`, and `strata check`, which takes the same arguments and refuses whatever `serve` would."""

import argparse

import trio

from strata.api.cli.check import check
from strata.api.cli.configure import configure
from strata.api.embedded.start import NO_HOOKS, Hooks
from strata.api.http import server
from strata.api.http.access import Access
from strata.settings.fields import items


def main(arguments: argparse.Namespace, hooks: Hooks | None) -> None:
    hooks = hooks or NO_HOOKS
    configuration = configure(arguments)
    service = configuration.service
    access = Access(service.api_key, [service.host, *items(service.allow_host)], items(service.allow_origin))
    if arguments.command == "check" or arguments.check_model:
        check(configuration, hooks.open_gpu)
    else:
        trio.run(server.serve, configuration, access, hooks)
