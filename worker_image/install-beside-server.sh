#!/bin/sh
# Adds the worker to a vLLM or SGLang image. Our packages go into an environment of their own, which
# reuses the image's torch. The server keeps running on exactly the packages that its makers chose.
set -eu
dist=$(dirname "$0") prefix=${1:-/opt/rljob}
python3 -m venv "$prefix"
"$prefix/bin/pip" uninstall --quiet --yes setuptools # an old one would hide the image's
# By path, since --system-site-packages would miss the packages of a server that has an environment of its own.
site=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
python3 -c 'import site; print(*(f"import site; site.addsitedir({p!r})" for p in site.getsitepackages()), sep="\n")' \
  >"$site/server.pth"
# What the image lacks comes at our tested version, and pip fails rather than bring a second torch.
python3 - "$dist/constraints.txt" >"$prefix/constraints.txt" <<'PYTHON'
import sys
from importlib.metadata import Distribution, version

print(f"torch=={version('torch')}")
for line in open(sys.argv[1]):
    if "==" in line and not any(Distribution.discover(name=line.partition("==")[0])):
        print(line, end="")
PYTHON
"$prefix/bin/pip" install --no-cache-dir -c "$prefix/constraints.txt" -r "$dist/requirements.txt" "$dist"/*.whl
printf '#!/bin/sh\nexec %s "$@"\n' "$(command -v python3)" >"$prefix/server-python"
chmod +x "$prefix/server-python"
