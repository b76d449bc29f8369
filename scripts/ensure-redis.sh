#!/bin/sh
# Puts redis-server on PATH with the system's package manager, or says what to type. Never asks for a password.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

has redis-server && exit 0

if has apt-get; then
    install='apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y redis-server'
elif has dnf; then
    install='dnf install -y /usr/bin/redis-server'
elif has apk; then
    install='apk add redis'
elif has brew; then
    install='brew install redis'
else
    echo 'redis-server is not on PATH. Install Redis with your package manager, then try again.' >&2
    exit 1
fi

echo 'redis-server is not on PATH: installing it.' >&2
if [ "$(id -u)" = 0 ] || [ "${install%% *}" = brew ]; then
    sh -c "$install" || true
else
    sudo -n sh -c "$install" || true
    install="sudo sh -c '$install'"
fi

has redis-server && exit 0
printf 'redis-server could not be installed. Type this, then try again:\n\n    %s\n' "$install" >&2
exit 1
