"""Small OpenAI-compatible servers on loopback, and the makers' own."""

import http.server
import json
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress

from tests.support.servers.environments import generation_for, server_python


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "authorization": self.headers["Authorization"], **body})
        reply = self.server.answer(body)
        status, reply = reply if isinstance(reply, tuple) else (200, reply)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def answering(answer):
    """`answer` takes a request's body, and gives the reply, or a status and the reply."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def served(backend, model, key, log, *arguments):
    """Gives the URL of vLLM or SGLang, started as a user would, with `model` under the name `served`."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    own = {
        "vllm": ["vllm.entrypoints.cli.main", "serve", model, "--max-model-len=512"],
        "sglang": ["sglang.launch_server", f"--model-path={model}", "--device=cpu", "--max-total-tokens=4096"],
    }[backend]
    common = ["--host=127.0.0.1", f"--port={port}", "--served-model-name=served", f"--api-key={key}", "--dtype=float32"]
    quiet = {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    with open(log, "w") as output:
        process = subprocess.Popen(
            [server_python(backend), "-m", *own, *common, *generation_for(backend)["args"], *arguments],
            env=os.environ | quiet | {"VLLM_USE_V2_MODEL_RUNNER": "0"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        url = f"http://127.0.0.1:{port}/v1"
        while not _answers(urllib.request.Request(f"{url}/models", headers={"Authorization": f"Bearer {key}"})):
            assert process.poll() is None, log.read_text()[-6000:]
            time.sleep(1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(request):
    with suppress(OSError), urllib.request.urlopen(request, timeout=10):
        return True
    return False
