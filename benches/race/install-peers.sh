#!/usr/bin/env bash
# Puts each peer's program in FOLDER/bin, unless it is there. Needs no root.
set -euo pipefail

folder=${1:?usage: install-peers.sh FOLDER}
mkdir -p "$folder/bin"
folder=$(realpath "$folder")

# Unpacked and not installed, because installing would start a service on a public port.
from_debian() {
    local name=$1 root=$folder/$1 missing deb
    [[ -x $folder/bin/$name ]] && return
    echo "installing $name from Debian" >&2
    mapfile -t missing < <(apt-get install --simulate --no-install-recommends "$name" |
        awk '$1 == "Inst" && $2 ~ /^lib/ { print $2 }')
    mkdir -p "$root"
    (cd "$root" && apt-get download -qq "$name" "${missing[@]}")
    for deb in "$root"/*.deb; do
        dpkg-deb --extract "$deb" "$root"
        rm "$deb"
    done
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' \
        "$root/usr/lib/$(uname -m)-linux-gnu" "$root/usr/sbin/$name" >"$folder/bin/$name"
    chmod +x "$folder/bin/$name"
}

from_pypi() {
    local name=$1 version=$2 root=$folder/$1-$2
    if [[ ! -x $root/bin/$name ]]; then
        echo "installing $name $version from PyPI" >&2
        python3 -m venv "$root"
        "$root/bin/pip" install --quiet --disable-pip-version-check --no-compile "$name==$version"
    fi
    ln -sf "$root/bin/$name" "$folder/bin/$name"
}

from_debian nginx
from_debian haproxy
from_pypi smg 1.13.0
from_pypi vllm-router 0.1.17
from_pypi sglang-router 0.3.2
