"""What the command imports before it does anything, which is nearly all of its start-up time."""

import subprocess
import sys

import pytest

LIST_MODULES = """
import sys
from strata.api.cli.main import main
try:
    main(sys.argv[1:])
finally:
    print("MODULES", *sys.modules)
"""


def imported_by(*arguments):
    """Returns the top-level packages that the command has imported by its end, and what it printed as errors."""
    done = subprocess.run([sys.executable, "-c", LIST_MODULES, *arguments], capture_output=True, text=True)
    packages = {module.partition(".")[0] for module in done.stdout.partition("MODULES")[2].split()}
    assert "strata" in packages
    return packages, done.stderr


@pytest.mark.parametrize("arguments", ["--version", "--help", "serve --help"])
def test_the_help_imports_no_large_library(arguments):
    packages, errors = imported_by(*arguments.split())
    assert not errors
    assert not packages & {
        "ctypes",
        "numpy",
        "trio",
        "jinja2",
        "gguf",
        "cuda",
        "starlette",
        "httpx",
        "huggingface_hub",
        "rich",
    }


@pytest.mark.slow
def test_a_server_of_a_local_file_imports_no_http_client(tmp_path):
    packages, errors = imported_by("serve", "--port", "0", "--device", "cpu", "-m", str(tmp_path))
    assert "holds no GGUF model" in errors
    assert not packages & {"httpx", "huggingface_hub", "rich"}
