"""Makes the project's virtual environment, .venv, or installs Strata there again if what it is built from has changed.

`run` and `run.cmd` call this before each command, so it imports little.
"""

import hashlib
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
STAMP = VENV / "installed"  # holds the digest of the inputs of the last installation
INPUTS = ("pyproject.toml", "setup.py", "kernels/common/*", "kernels/cpu/*", "kernels/system/**/*.[ch]")


def inputs_digest() -> str:
    """The clone's path counts too, since a virtual environment cannot be moved."""
    files = sorted(path for pattern in INPUTS for path in ROOT.glob(pattern))
    return hashlib.sha256(bytes(ROOT) + b"".join(path.read_bytes() for path in files)).hexdigest()


def main() -> None:
    digest = inputs_digest()
    if STAMP.exists() and STAMP.read_text() == digest:
        return
    print(f"Installing Strata into {VENV}", file=sys.stderr, flush=True)
    python = Path(sysconfig.get_path("scripts", "venv", {"base": VENV}), "python")
    make = [sys.executable, "-m", "venv", VENV]
    install = [python, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}[dev]"]
    for command in (make, install):
        if status := subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr):
            sys.exit(status)
    STAMP.write_text(digest)


if __name__ == "__main__":
    main()
