#!/usr/bin/env bash
# install-tools.sh DIR: puts the tools of deploy/check in DIR. It installs only what is missing.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?usage: install-tools.sh DIR}"
cd "$1"

apt_as_root() {
  local sudo=()
  [ "$EUID" -eq 0 ] || sudo=(sudo)
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"
}

packages=(cargo-deny=0.19 docker-compose=5 etcd=3.4 kubernetes-client=1.34 kubernetes-helm=4
  kubernetes-server=1.34 redis-server=8)
if [ "$(cat conda/packages 2>/dev/null)" != "${packages[*]}" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is needed to install ${packages[*]}: put it on PATH and run again" >&2
    exit 1
  fi
  rm -rf conda
  micromamba create --quiet --yes --prefix "$PWD/conda" --channel conda-forge "${packages[@]}"
  echo "${packages[*]}" >conda/packages
fi

# conda-forge has no promtool. Debian's package is only unpacked, as installing starts a server.
if [ ! -d debian ]; then
  apt_as_root update
  rm -rf unpacking && mkdir unpacking
  (
    cd unpacking
    apt-get -qq download prometheus
    dpkg-deb --extract prometheus_*.deb .
    # From Debian 13 it is a package of its own.
    if [ ! -x usr/bin/promtool ]; then
      apt-get -qq download promtool
      dpkg-deb --extract promtool_*.deb .
    fi
    rm ./*.deb
  )
  mv unpacking debian
fi

if ! command -v buildah >/dev/null || ! command -v systemd-analyze >/dev/null ||
  [ ! -x /bin/kill ]; then
  apt_as_root update
  apt_as_root install --no-install-recommends buildah procps systemd
fi

[ -x python/bin/pip ] || python3 -m venv python
python/bin/pip install --quiet --disable-pip-version-check --requirement "$here/requirements.txt"
