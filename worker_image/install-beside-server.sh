#!/bin/sh
# Adds the worker to a vLLM or SGLang image. Our packages go into an environment of their own, which
# reuses the image's torch. The server keeps running on exactly the packages that its makers chose.
set -eu
python3 -m venv --system-site-packages /opt/rljob
/opt/rljob/bin/pip install --no-cache-dir -r /dist/requirements.txt /dist/*.whl
printf '#!/bin/sh\nexec %s "$@"\n' "$(command -v python3)" >/opt/rljob/server-python
chmod +x /opt/rljob/server-python
