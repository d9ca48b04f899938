#!/usr/bin/env bash
# install.sh DIR [ENGINE...]: puts the engines, SDKs and agents of tests/real/run in DIR, and
# installs its Debian packages. It installs only what is missing.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
"$here/engines/install.sh" "$@"
engines=$(cd "$1" && pwd)

PATH=$PATH:/usr/sbin
packages=() servers=()
command -v chromium >/dev/null || packages+=(chromium fonts-dejavu-core)
compgen -G '/usr/lib/*/libnss_wrapper.so' >/dev/null || packages+=(libnss-wrapper)
for server in nginx redis-server; do
  command -v "$server" >/dev/null || servers+=("$server")
done
packages+=("${servers[@]}")
if [ ${#packages[@]} -gt 0 ]; then
  sudo=()
  [ "$EUID" -eq 0 ] || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${packages[@]}"
  # Debian starts a server as it installs it. The tests start their own.
  for server in "${servers[@]}"; do
    "${sudo[@]}" invoke-rc.d "$server" stop
    "${sudo[@]}" update-rc.d "$server" disable
  done
fi

[ -x "$engines/sdk/bin/pip" ] || python3 -m venv "$engines/sdk"
"$engines/sdk/bin/pip" install --quiet --requirement "$here/requirements.txt"
npm_install() {
  PATH=$engines/node/bin:$PATH npm install --prefix "$engines/$1" --loglevel error --save-exact \
    --prefer-offline --ignore-scripts --no-audit --no-fund --no-update-notifier "${@:2}"
}
# These depend on nothing but their own binaries, so their versions pin everything.
npm_install node-sdk openai@7.79.0
npm_install agents @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3
# The one install script that is needed: it makes Claude Code's binary its command.
"$engines/node/bin/node" "$engines/agents/node_modules/@anthropic-ai/claude-code/install.cjs"
