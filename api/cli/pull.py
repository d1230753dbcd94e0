"""`strata pull`: downloads what a start with the same settings would, and prints where the model is."""

import argparse

from strata.api.cli.configure import configure
from strata.planning.model_files import gather


def main(arguments: argparse.Namespace, _hooks: object) -> None:
    configuration = configure(arguments)
    print(gather(configuration.service.model, configuration.settings, is_pull=True))
