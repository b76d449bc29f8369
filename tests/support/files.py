"""The checkout's files, and those that tests write."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def write(file, text):
    """In one step, so that no poll can see a part."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.with_name("..new").write_text(text)
    file.with_name("..new").replace(file)
    return file


def instructions(name):
    return re.findall(rf"^{name} (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)


IMAGE_VARIABLES = dict(pair.split("=") for pair in " ".join(instructions("ENV")).split())
