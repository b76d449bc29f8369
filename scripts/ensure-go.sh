#!/bin/sh
# Prints the directory of a Go that is new enough for the Go client's generators and linter. If the one on PATH
# is older, as Debian's is, it downloads a newer one as a module, which any Go can do.
set -eu

wanted=go1.26.8

present=$(go env GOVERSION)
if [ "$(printf '%s\n' "${wanted%.*}" "$present" | sort -V | head -n 1)" = "${wanted%.*}" ]; then
    dirname "$(command -v go)"
    exit
fi

home="$(cd "$(dirname "$0")/.." && pwd)/.venv/$wanted"
if [ ! -x "$home/bin/go" ]; then
    module="golang.org/toolchain@v0.0.1-$wanted.$(go env GOOS)-$(go env GOARCH)"
    (cd / && go mod download "$module") >&2
    mkdir -p "$home"
    cp -R "$(go env GOMODCACHE)/$module/." "$home"
    chmod -R u+w "$home"
    # A module's archive keeps no file modes, and can hold no go.mod below its top.
    find "$home" -name _go.mod -exec sh -c 'cp "$1" "${1%_go.mod}go.mod"' sh {} \;
    chmod -R +x "$home/pkg/tool" "$home/bin"
fi
echo "$home/bin"
