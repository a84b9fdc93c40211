"""The http reward, against a server on loopback."""

import http.server
import json
import threading
from dataclasses import replace

import pytest

from rljob_api.errors import UserError
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.data.values import IMAGE_KEY
from rljob_worker.rewards.rules import check_rewards
from rljob_worker.runtime import endpoint
from tests.rewards.helpers import ROW, score, values
from tests.support.vision import as_url, picture

HANG, HANG_UP = "hang", "hang up"


class Grader(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.headers["Authorization"], body))
        reply = self.server.replies.pop(0)
        if reply == HANG:
            self.server.finished.wait(60)
        elif reply != HANG_UP:
            self.send_response(reply[0])
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(reply[1].encode())


@pytest.fixture
def grader(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_PAUSE_SECONDS", 0.01)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Grader) as server:
        server.requests, server.finished = [], threading.Event()

        def answering(*replies, **fields):
            server.replies = list(replies)
            return RewardSpec.model_validate({"type": "http", "url": f"http://127.0.0.1:{server.server_port}"} | fields)

        server.answering = answering
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


def test_it_posts_the_group_with_the_token(grader, monkeypatch):
    spec = grader.answering((200, '{"rewards": [1, null, {"score": 0.5, "style": 2}]}'), tokenEnv="GRADER_TOKEN")
    with pytest.raises(UserError, match="tokenEnv names a variable that holds no token"):
        check_rewards([spec])
    monkeypatch.setenv("GRADER_TOKEN", "secret\n")
    groups = score(spec, ["a", "b", "c"])
    assert (values(groups, "http"), groups[0][2]["http/style"]) == ([[1, None, 0.5]], 2)
    body = {"prompt": "Q", "completions": ["a", "b", "c"], "answer": "4", "columns": ROW.columns}
    assert grader.requests == [("Bearer secret", body)]


def test_it_posts_a_rows_images(grader):
    row = replace(ROW, images=(picture(),), image_places=(("prompt", 0, 0),), columns={"image": {IMAGE_KEY: 0}})
    score(grader.answering((200, "[1]")), ["a"], row=row)
    assert (
        grader.requests[0][1].items() >= {"prompt": "Q", "images": [as_url(picture())], "columns": {"image": 0}}.items()
    )


def test_it_tries_again_after_what_may_pass(grader):
    spec = grader.answering((503, ""), (429, ""), HANG_UP, HANG, (200, "[1]"), timeoutSeconds=2)
    assert score(spec, ["a"]) == [[{"http": 1, "http/error": 0}]]


def test_failures_are_counted_and_an_outage_asks_for_a_restart(grader, caplog):
    assert score(grader.answering((500, "oops"), (500, "oops"), retries=1), ["a"]) == [
        [{"http": None, "http/error": 1}]
    ]
    assert "it answered 500 'oops'" in caplog.text
    with pytest.raises(ConnectionError, match="2 prompts in a row"):
        score(grader.answering((500, ""), (500, ""), retries=0), ["a"], ["b"])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, ""), "Check the token"),
        ((404, ""), "Check its url"),
        ((307, ""), "Check its url"),
        ((200, "<html>"), "must answer with JSON"),
        ((200, "[1, 2]"), "gave 2 rewards for 1 completions"),
    ],
)
def test_what_no_retry_can_mend_fails_at_once(grader, reply, message):
    with pytest.raises(UserError, match=message):
        score(grader.answering(reply), ["a"])
    assert len(grader.requests) == 1
