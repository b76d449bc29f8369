"""The last release, from git's history, as a tree of source that runs on this environment's dependencies."""

import os
import subprocess
from pathlib import Path
from typing import Final

RELEASE: Final = "97d0937"
CHECKOUT: Final = Path(__file__).parents[1]

_PARTS: Final = "ratelimit", "server", "clients/python", "examples"


class NoReleaseError(Exception):
    """The release cannot be had here, as in a shallow clone."""


def unpack(directory: Path) -> Path:
    command = "git", "-C", str(CHECKOUT), "archive", RELEASE, *_PARTS
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise NoReleaseError(f"release {RELEASE} needs git and the whole history: {error}") from None
    subprocess.run(["tar", "-x", "-C", str(directory)], input=archive, check=True)
    return directory


def variables_for(tree: Path) -> dict[str, str]:
    """With these, Python finds the three packages in `tree`, and everything else in the checkout."""
    path = tree, tree / "server", tree / "clients/python", CHECKOUT
    # Without a safe path, the working directory would come first.
    return {"PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONSAFEPATH": "1"}
