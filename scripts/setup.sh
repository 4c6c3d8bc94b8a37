#!/usr/bin/env bash
# Creates .venv and installs the project there, with the tested versions. Further arguments go to `uv pip install`.
set -euo pipefail
cd "$(dirname "$0")/.."

version=$(<.python-version)
has_version() { [[ $("$1" --version 2>/dev/null) == "Python $version."* ]]; }

if [[ -x .venv/bin/pip ]] && ! has_version .venv/bin/python; then
    echo "error: .venv was not made with Python $version; delete that directory, and run this again" >&2
    exit 1
fi
if [[ ! -x .venv/bin/pip ]]; then
    python=${PYTHON:-python3}
    has_version "$python" || python=python$version
    if ! has_version "$python"; then
        echo "error: Python $version is needed; name it with PYTHON=/path/to/python" >&2
        exit 1
    fi
    "$python" -m venv .venv
fi
echo "Installing into .venv"
[[ -x .venv/bin/uv ]] || .venv/bin/pip install --quiet uv==0.14.1

# uv installs several times faster than pip, but does not read pip's settings, which are lines such as global.cert='PATH'.
export UV_INDEX_STRATEGY=unsafe-best-match # pip's rule: the best version in any index
options=(--quiet --python .venv)
while IFS="'" read -r key value _; do
    read -r value <<<"${value//\\n/ }"
    case $key in
        *.index-url=) export UV_INDEX_URL=$value ;;
        *.extra-index-url=) export UV_EXTRA_INDEX_URL=$value ;;
        *.find-links=) export UV_FIND_LINKS=${value// /,} ;;
        *.trusted-host=) export UV_INSECURE_HOST=$value ;;
        *.cert=) export SSL_CERT_FILE=$value ;;
        *.proxy=) export ALL_PROXY=$value ;;
        *.no-index=) [[ $value == [0FfNn]* ]] || options+=(--no-index) ;;
    esac
done < <(.venv/bin/pip config list)
# Python compiles a module at its first import, and keeps the result unless this variable is set.
[[ -z ${PYTHONDONTWRITEBYTECODE:-} ]] || options+=(--compile-bytecode)
.venv/bin/uv pip install "${options[@]}" -r requirements.txt "$@"
