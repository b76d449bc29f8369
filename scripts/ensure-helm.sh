#!/bin/sh
# Prints a directory to add to PATH, after which helm and kubectl are both on it. If one is missing, they go into .venv.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

home="${1:-$(cd "$(dirname "$0")/.." && pwd)/.venv/helm}"
PATH="$PATH:$home/bin"

if ! has helm || ! has kubectl; then
    if ! has micromamba; then
        echo 'helm and kubectl could not be installed. Put them or micromamba on PATH, then try again.' >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$home" --channel conda-forge kubernetes-helm kubernetes-client >&2
fi
{ helm version --short && kubectl version --client; } >&2
echo "$home/bin"
