#!/usr/bin/env bash
# Installs the peers, builds the harness and runs it.
# See docs/internals/performance.md, or pass --help.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
export TAILWISE_PEERS=${XDG_CACHE_HOME:-$HOME/.cache}/tailwise-peers

[[ " $* " =~ \ (-h|--help|--report-only)\  ]] || "$here/install-peers.sh" "$TAILWISE_PEERS"
exec cargo run --quiet --release --manifest-path "$here/Cargo.toml" -- "$@"
