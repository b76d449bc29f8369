#!/bin/sh
# Prints the path of a valkey-server, for RATELIMIT_TEST_REDIS_SERVER. If there is none, it installs one: from
# conda-forge into .venv where there is micromamba, or else with apt. Never asks for a password.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

home="$(cd "$(dirname "$0")/.." && pwd)/.venv/valkey"
PATH="$PATH:$home/bin"

if ! has valkey-server && has micromamba; then
    micromamba create --yes --quiet --prefix "$home" --channel conda-forge valkey-server >&2 || true
fi
if ! has valkey-server && has apt-get; then
    install='apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y valkey-server'
    if [ "$(id -u)" = 0 ]; then sh -c "$install" >&2 || true; else sudo -n sh -c "$install" >&2 || true; fi
fi

command -v valkey-server && exit 0
echo 'valkey-server could not be installed. Put it on PATH, then try again.' >&2
exit 1
