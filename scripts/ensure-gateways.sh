#!/bin/sh
# Prints a directory to add to PATH, after which nginx, caddy and traefik are all on it. Those that are missing go
# into .venv. Debian's packages are only unpacked, because installing them would start their services.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

home="${1:-$(cd "$(dirname "$0")/.." && pwd)/.venv/gateways}"
PATH="$PATH:$home/bin"
mkdir -p "$home/bin"

unpack() {
    (
        cd "$home"
        apt-get download "$1" || { apt-get update && apt-get download "$1"; }
        dpkg-deb --extract "$1"_*.deb debian
        rm "$1"_*.deb
    ) >&2
    ln -sf "$home/debian/$2/$1" "$home/bin"
}

has nginx || unpack nginx usr/sbin
has caddy || unpack caddy usr/bin
if ! has traefik && has micromamba; then
    micromamba create --yes --quiet --prefix "$home/conda" --channel conda-forge traefik >&2
    ln -sf "$home/conda/bin/traefik" "$home/bin"
fi
if ! has traefik; then
    echo 'traefik could not be installed. Put it or micromamba on PATH, then try again.' >&2
    exit 1
fi
{ nginx -v && caddy version && traefik version; } >&2
echo "$home/bin"
