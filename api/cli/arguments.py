"""Parses the command line of `strata`.

The flags of the settings are made from their declarations. argparse only collects those flags as they were spelled,
and settings/sources.py interprets them, in the same way as the flags in a config file.

`--help` ends here, so this module imports nothing that is slow to load, such as numpy or trio.
"""

import argparse
import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from strata.errors import SetupError
from strata.settings import sampling_options, upstream
from strata.settings.fields import DEFAULT_CALIBRATION_ROUNDS, FIELDS, LISTS, spelled
from strata.settings.rules import flag, rule_of
from strata.settings.sources import BARE_FLAG_VALUES, FLAGS, unknown_flag

_SERVER_SETTINGS = ("host", "port", "api_key", "model_name", "log", *LISTS)
_NOT_FLAGS = {"command", "flags", "words"}  # the attributes of the parsed arguments that no flag is named after

# "TCP/IP" and "24/7" have the form of a repo's name too, so a prompt counts as a repo only if it has one of these.
_SIGN_OF_REPO = re.compile(r"[-_:]|gguf|\.co/", re.IGNORECASE)
# argparse would read a flag of llama-server such as -ctk as -c with the value "tk".
_LONGER_THAN_OUR_FLAG = re.compile(r"-[ct][a-z]+")


class _CollectFlag(argparse.Action):
    """Appends a setting's flag, as it was spelled, and its text to the attribute `flags`."""

    def __call__(self, _: object, namespace: argparse.Namespace, text: Any, spelling: str | None = None) -> None:
        namespace.flags = [*namespace.flags, (spelling, text)]


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Returns the command and its options. `flags` lists the settings' flags, and `run` also has a `prompt`.

    Words that are left over raise SetupError. argparse's own message would quote them all, and one may be an API key.
    """
    for word in itertools.takewhile(lambda word: word != "--", argv):
        if _LONGER_THAN_OUR_FLAG.fullmatch(word):
            raise unknown_flag(word, argv[0], known=())
    arguments, rest = _parser().parse_known_args(argv)
    if arguments.command == "run":
        while rest and not _is_flag(rest[0]):  # argparse takes only the first group of words between the flags
            arguments.words.append(rest.pop(0))
    if rest and _is_flag(rest[0]):
        own_flags = [flag(name) for name in vars(arguments) if name not in _NOT_FLAGS]
        raise unknown_flag(rest[0], arguments.command, own_flags)
    if rest:
        raise SetupError(f"There is a value without a flag. See strata {arguments.command} --help.")
    if arguments.command == "run":
        _read_model_and_prompt(arguments)
    if arguments.command == "pull":
        _read_pulled_model(arguments)
    return arguments


def _is_flag(word: str) -> bool:
    """Follows argparse, for which a word with a space is no flag even if it starts with a dash."""
    return word.startswith("-") and " " not in word


def _read_model_and_prompt(arguments: argparse.Namespace) -> None:
    """Interprets the words of `strata run [MODEL] [PROMPT]`. If a flag names the model, no word does."""
    words = list(arguments.words)
    has_model_flag = any(FLAGS[spelling] == "model" for spelling, _ in arguments.flags)
    if words and not has_model_flag and _names_model(words[0]):
        arguments.flags = [*arguments.flags, ("-m", words.pop(0))]
    if len(words) > 1:
        raise SetupError("There is a value without a flag. Put the prompt in quotes, and name the model with -m.")
    arguments.prompt = words[0] if words else None


def _read_pulled_model(arguments: argparse.Namespace) -> None:
    if arguments.words is not None:
        arguments.flags = [*arguments.flags, ("-m", arguments.words)]
    elif arguments.config is None and not any(FLAGS[spelling] == "model" for spelling, _ in arguments.flags):
        raise SetupError("Name the model to pull. `strata models` lists those of Flash-Next.")


def _names_model(word: str) -> bool:
    """Tells whether a word is meant as a model. A mistyped name counts, so that it ends in an error and not a chat."""
    from strata.files.hub_name import parse_hub_name

    if _SIGN_OF_REPO.search(word) and parse_hub_name(word):
        return True
    if re.fullmatch(r"\S+\.gguf", word, re.IGNORECASE):
        return True
    try:
        path = Path(word).expanduser()
        if path.is_dir():
            return bool(word) and any(entry.suffix.lower() == ".gguf" for entry in path.iterdir())
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(b"GGUF")) == b"GGUF"  # the files in Ollama's store have no suffix
    except (OSError, RuntimeError, ValueError):
        pass  # a prompt can be too long for a path, or start with the ~ of no user
    return False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "strata", description="Runs mixture-of-experts models that are far larger than the GPU."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")  # main.py answers it
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=help, description=help, allow_abbrev=False)

    run = add_command("run", "one reply, or a chat in the terminal")
    _add_settings(run, left_out=_SERVER_SETTINGS)
    _add_sampling(run)
    run.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="[MODEL] PROMPT",
        help="MODEL is the same as -m. Piped text goes before the PROMPT. Without a PROMPT, it opens a chat",
    )
    run.add_argument("--system", metavar="TEXT", help="the system prompt")
    run.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="a picture for the first message; repeat it"
    )
    run.add_argument("--url", help="chat with the server there, such as http://127.0.0.1:8080, and load no model")
    run.add_argument("--api-key", help="for --url (default: STRATA_API_KEY)")

    serve = add_command("serve", "a server for OpenAI's and Anthropic's APIs")
    check = add_command("check", "whether the model will load, and where each byte goes")
    for command in (serve, check):
        _add_settings(command)
        _add_sampling(command)
        command.add_argument("--check-model", action="store_true", help=argparse.SUPPRESS)  # Straydog's `check`

    models = add_command("models", "the published files of Flash-Next and DeepSeek, and how each fits this machine")
    _add_settings(models, left_out=_SERVER_SETTINGS)

    pull = add_command("pull", "download a model, with its draft layer and vision tower")
    _add_settings(pull, left_out=FIELDS.keys() - {"model", "mtp", "mmproj", "cache"})
    pull.add_argument("words", nargs="?", metavar="MODEL", help="the same as -m")

    _add_settings(add_command("list", "the downloaded models"), left_out=FIELDS.keys() - {"cache"})

    remove = add_command("rm", "remove downloaded models, and the files that only they use")
    _add_settings(remove, left_out=FIELDS.keys() - {"cache"})
    remove.add_argument("words", nargs="+", metavar="MODEL", help="as `strata list` shows it, or as -m takes it")

    calibrate = add_command("calibrate", "tune a running server")
    calibrate.add_argument("--url", default="http://127.0.0.1:8080", help="default: %(default)s")
    calibrate.add_argument("--served-model", metavar="NAME", help="which of llama-swap's (default: the one that runs)")
    calibrate.add_argument("--api-key", help="default: STRATA_API_KEY")
    calibrate.add_argument(
        "--rounds", default=DEFAULT_CALIBRATION_ROUNDS, help="more find smaller gains (default: %(default)s)"
    )

    add_command("bench", "measure a server")  # it is listed here for --help, and parses its own options
    return parser


def _add_settings(parser: argparse.ArgumentParser, *, left_out: Collection[str] = ()) -> None:
    """Adds --config, a flag for each setting, and the C++ Strata's flags, which the help does not show."""
    parser.add_argument("--config", metavar="FILE", help="a JSON file of settings, such as the C++ Strata's run config")
    parser.set_defaults(flags=[])
    for name in FIELDS:
        if name not in left_out:
            _add_setting(parser, name)
    for spelling in FLAGS.keys() & {*upstream.RENAMED, *upstream.UNUSED}:
        value_count = 0 if spelling in upstream.SWITCHES else None
        parser.add_argument(spelling, action=_CollectFlag, nargs=value_count, help=argparse.SUPPRESS)


def _add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "For each request that does not say. The defaults are the model's.")
    for option, help in sampling_options.HELP.items():
        group.add_argument(flag(option), action=_CollectFlag, help=help)


def _add_setting(parser: argparse.ArgumentParser, name: str) -> None:
    field = FIELDS[name]
    spellings = ["-m", flag(name)] if name == "model" else [flag(name)]
    help = rule_of(field).help
    if name in LISTS:
        help += "; repeat it, or use commas"
    if field.default is not None:
        help += f" (default: {spelled(name, field.default)})"

    if flag(name) in BARE_FLAG_VALUES:
        parser.add_argument(*spellings, action=_CollectFlag, nargs="?", const=BARE_FLAG_VALUES[flag(name)], help=help)
    else:
        parser.add_argument(*spellings, action=_CollectFlag, help=help)
