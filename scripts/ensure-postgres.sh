#!/bin/sh
# Prints directories to add to PATH, after which initdb, postgres and pgbouncer are all on it. Installs those that are
# missing with apt. Never asks for a password.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }
# Debian keeps the server's programs off PATH.
places() { echo "$(find /usr/lib/postgresql -maxdepth 2 -name bin 2>/dev/null | sort -V | tail -n 1):/usr/sbin" | sed 's/^://'; }
missing() (
    PATH="$PATH:$(places)"
    has initdb || echo postgresql
    has pgbouncer || echo pgbouncer
)

if [ -n "$(missing)" ] && has apt-get; then
    install="apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y $(missing | xargs)"
    if [ "$(id -u)" = 0 ]; then sh -c "$install" >&2 || true; else sudo -n sh -c "$install" >&2 || true; fi
fi
if [ -n "$(missing)" ]; then
    echo "These could not be installed: $(missing | xargs). Put them on PATH, then try again." >&2
    exit 1
fi
places
