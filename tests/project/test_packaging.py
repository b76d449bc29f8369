"""What an install holds, that it serves away from the checkout, and what an import loads."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from ratelimit_client import Client
from tests.support.files import ROOT
from tests.support.server import ServerProcess

PACKAGES = {
    "ratelimit": ROOT / "ratelimit",
    "ratelimit_client": ROOT / "clients/python/ratelimit_client",
    "ratelimit_server": ROOT / "server/ratelimit_server",
}
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]


def pip(command, *arguments):
    subprocess.run([sys.executable, "-m", "pip", command, *OFFLINE, *arguments], check=True)


def shipped_files(directory):
    return [path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def assert_serves(requirement, directory, redis_url, prefix, monkeypatch):
    """Install `requirement`, and decide on Redis, which takes the Lua files too."""
    target = directory / "installed"
    pip("install", "--no-compile", "--target", target, requirement)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(target), sysconfig.get_path("purelib")]))
    server = ServerProcess("--limit", f"{prefix}=1/day", "--store", redis_url)
    # -S skips the .pth file of the editable install, so the checkout cannot fill a gap in this one.
    server.command[:1] = [sys.executable, "-S", str(target / "bin" / "ratelimit")]
    with server, Client(server.address, timeout=20) as client:
        results = [client.keyed(prefix).take("k") for _ in range(2)]
    assert [(result.allowed, result.degraded) for result in results] == [(True, False), (False, False)]


def test_a_wheel_holds_exactly_the_three_packages_and_serves(tmp_path, redis_server, prefix, monkeypatch):
    pip("wheel", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {
        path.relative_to(directory.parent).as_posix()
        for directory in PACKAGES.values()
        for path in shipped_files(directory)
    }
    assert {f"{package}/py.typed" for package in PACKAGES} <= held
    assert_serves(wheel, tmp_path, redis_server.url, prefix, monkeypatch)


def test_an_install_from_git_serves(tmp_path, redis_server, prefix, monkeypatch):
    # A repository of its own, so that the test sees uncommitted work and runs from a source archive too.
    repository = tmp_path / "repository"
    for directory in PACKAGES.values():
        shutil.copytree(directory, repository / directory.relative_to(ROOT))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Copy"]):
        subprocess.run([*git, *arguments], cwd=repository, env=environment, check=True)
    assert_serves(f"git+{repository.as_uri()}", tmp_path, redis_server.url, prefix, monkeypatch)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("ratelimit", {"grpc", "google.protobuf", "redis"}),
        ("ratelimit.aio", {"grpc", "google.protobuf", "redis"}),
        ("ratelimit_client", {"ratelimit_server", "redis", "typer", "yaml"}),
        ("ratelimit_server._cli.app", {"grpc", "redis", "yaml"}),
    ],
)
def test_an_import_loads_only_what_it_needs(module, unwanted):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert module in loaded
    assert not loaded & unwanted
