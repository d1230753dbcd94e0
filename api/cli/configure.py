"""Turns a command's parsed arguments into its configuration."""

import argparse
import os
from pathlib import Path

from strata.settings.configuration import Configuration
from strata.settings.sources import read_flags


def configure(arguments: argparse.Namespace) -> Configuration:
    """Loads the settings, and exports the two that the driver and child processes read from the environment."""
    config_path = None
    if arguments.config is not None:
        config_path = Path(os.path.expanduser(arguments.config)).absolute()  # noqa: PTH111 (Path's own can raise)
    configuration = Configuration.load(read_flags(arguments.flags), config_path)

    service = configuration.service
    if service.cuda_visible_devices is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = service.cuda_visible_devices
    if service.cache is not None:
        os.environ["STRATA_CACHE"] = service.cache
    return configuration
