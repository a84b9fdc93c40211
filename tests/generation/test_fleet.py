"""Real servers with the built-in generator, and what can go wrong between them and the trainer."""

import asyncio
import signal
import socket
import threading
from contextlib import ExitStack, closing, suppress
from urllib.error import HTTPError

import psutil
import pytest

from rljob_api.errors import ManifestError
from rljob_api.plan import make_plan
from rljob_api.protocol import READ_TOKEN_VARIABLE, Report
from rljob_worker.generation.base import Request, Sampling
from rljob_worker.generation.messages import (
    MAX_BODY_BYTES,
    Fetch,
    Generate,
    Reply,
    Serve,
    ServerState,
    from_body,
    to_body,
)
from rljob_worker.rollouts.fleet import dispatch
from rljob_worker.rollouts.fleet.bookings import Booked, Bookings, Turn
from rljob_worker.rollouts.fleet.members import FAN_OUT
from rljob_worker.runtime.channel import Channel, Link
from tests.support.cluster.processes import free_ports
from tests.support.cluster.waiting import wait_for
from tests.support.servers.running import TOKENS, Fleet, Server, server_spec
from tests.support.tiny import tiny_model

SHORT = [Request((20, 21, 22), seed, Sampling(5)) for seed in range(2)]
LONG = [Request((20, 21, 22), seed, Sampling(400)) for seed in range(2)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [tiny_model(tmp_path_factory.mktemp("model"), seed=seed) for seed in range(2)]


@pytest.fixture
def start(tmp_path, models):
    """Gives servers that all serve step 0, and their fleet."""
    with ExitStack() as stack:

        def start(count=1, server_timeout=300, fleet_timeout=20, cache_tokens=4096, through=lambda address: address):
            spec = server_spec(generation={"timeoutSeconds": server_timeout, "maxCacheTokens": cache_tokens})
            servers = [stack.enter_context(closing(Server(spec, tmp_path))) for _ in range(count)]
            addresses = [through(server.address) for server in servers]
            fleet = stack.enter_context(closing(Fleet(addresses, tmp_path, fleet_timeout)))
            publish(fleet, servers, fleet.spool(models[0], 0))
            return fleet, *servers

        yield start


def state_of(server):
    return ServerState.model_validate_json(server.get("/state"))


def call(server, route, message):
    return from_body(Reply, server.ask(route, body=to_body(message)))


def status_of(server, route, **arguments):
    with pytest.raises(HTTPError) as refusal:
        server.get(route, **arguments)
    return refusal.value.code


def publish(fleet, servers, release):
    def all_serve_it():
        return [server.state.serving for server in fleet.members.started()] == [release.version] * len(servers)

    fleet.publish(release)
    wait_for(all_serve_it, "the weights to arrive", interval=0.05)


def rank_of(server):
    return psutil.Process(server.process.pid).children()[0]


def busy_one(servers):
    return wait_for(lambda: next((s for s in servers if s.metric("running_samples")), None), "work", interval=0.01)


def test_routes_need_the_token_and_refuse_bad_bodies(start):
    fleet, server = start()
    reader = TOKENS[READ_TOKEN_VARIABLE]
    for route, body in {"/state": None, "/weights/0-0/config.json": None, "/fetch": b"{}", "/serve": b"{}"}.items():
        assert [status_of(server, route, body=body, token=token) for token in ("", "other", reader)] == [401, 401, 403]
    assert [status_of(server, route, token="other") for route in ("/report", "/metrics", "/generate")] == [401] * 3
    assert server.get("/healthz", token="") == "ok"
    assert Report.model_validate_json(server.get("/report", token=reader)).activity == "serving the weights of step 0"

    assert status_of(server, "/generate", body=b"[") == status_of(server, "/generate", body=b"{}") == 400
    assert status_of(server, "/generate", body=b"{}", headers={"Content-Length": str(MAX_BODY_BYTES + 1)}) == 413
    assert (
        status_of(server, "/weights/0-0/..%2F0-0%2Fconfig.json") == status_of(server, "/weights/0-1/config.json") == 404
    )
    assert len(fleet.generate(SHORT)[0].token_ids) == 5


def test_a_broken_transfer_leaves_the_old_weights_in_service(start, models):
    fleet, server = start()
    before, release = fleet.generate(SHORT), fleet.spool(models[1], 1)
    shard = fleet.staging.folder(release.whole.name) / "model-00001.safetensors"
    whole = shard.read_bytes()
    fetch = Fetch(parcel=release.whole, source=fleet.address)
    for broken in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), whole + b"more"):
        shard.write_bytes(broken)
        assert "model-00001.safetensors" in call(server, "/fetch", fetch).error
        assert (
            "not fetched" in call(server, "/serve", Serve(version=release.version, way=[release.whole], keep=[])).error
        )
        assert status_of(server, "/weights/0-1/config.json") == 404
        assert fleet.generate(SHORT) == before

    fleet.publish(release)
    wait_for(lambda: fleet.warnings, "the user to be told")
    shard.write_bytes(whole)
    assert fleet.generate(SHORT)[0].versions == [1] * 5


def test_a_new_attempt_never_samples_from_an_abandoned_future(start, models):
    fleet, server = start()
    first = fleet.generate(SHORT)
    abandoned = fleet.spool(models[1], 7)
    publish(fleet, [server], abandoned)
    restored = fleet.spool(models[0], 0, attempt=1)
    assert "needs 1-0" in call(server, "/generate", Generate(oldest=restored.version, requests=SHORT)).error

    fleet.publish(restored)
    assert fleet.generate(SHORT) == first
    late = Fetch(parcel=abandoned.whole, source=fleet.address)
    assert "followed by attempt 1" in call(server, "/fetch", late).error


def test_servers_pass_weights_on_share_the_work_and_delete_old_versions(start, models):
    fleet, *servers = start(6)
    for step in (1, 2):
        sent, release = fleet.staging.bytes_sent, fleet.spool(models[1], step)
        size = release.whole.size
        publish(fleet, servers, release)
        assert size <= fleet.staging.bytes_sent - sent <= FAN_OUT * size
    for server in servers:
        assert sorted(path.name for path in (server.scratch / "weights").iterdir()) == ["0-2"]

    fleet.publish(fleet.spool(models[0], 3))  # the first to get it must not get all the work
    groups = [fleet.start([Request((20,), seed, Sampling(10)) for seed in range(2)]) for _ in servers]
    assert all(group.result(120)[0].versions == [3] * 10 for group in groups)
    assert [server.metric("tokens_total") for server in servers] == [20] * 6


def token_ids(completions):
    return [completion.token_ids for completion in completions]


def test_a_server_that_is_told_to_stop_hands_back_its_tokens(start):
    fleet, *servers = start(2)
    running = fleet.start(LONG)
    leaving = busy_one(servers)
    call(leaving, "/generate", Generate(oldest=(0, 0), requests=SHORT))  # by now the long ones have tokens too
    leaving.signal(signal.SIGTERM)

    completions = running.result(300)
    (other,) = set(servers) - {leaving}
    leaving.process.join(60)
    assert (leaving.process.exitcode, fleet.generator.resent) == (0, 0)
    assert 0 < other.metric("tokens_total") < 800
    assert [len(tokens) for tokens in token_ids(completions)] == [400, 400]
    assert [tokens[:5] for tokens in token_ids(completions)] == token_ids(fleet.generate(SHORT))


@pytest.mark.parametrize("fault", ["killed", "frozen", "generator killed", "generator frozen"])
def test_a_failing_servers_work_ends_the_same_elsewhere(start, fault):
    fleet, *servers = start(2, server_timeout=5 if fault == "generator frozen" else 300, fleet_timeout=5)
    expected = token_ids(fleet.generate(SHORT))
    for server in servers:
        rank_of(server).suspend()  # so that the request cannot finish before the fault
    running = fleet.start(SHORT)
    failing = busy_one(servers)
    (other,) = set(servers) - {failing}
    rank_of(other).resume()

    if fault == "generator killed":
        rank_of(failing).kill()
        assert "rank 0 ended" in (cause := str(failing.failure())) or "was killed" in cause
    elif fault == "generator frozen":
        assert "no token came" in str(failing.failure())
    else:
        failing.signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    assert token_ids(running.result(300)) == expected
    assert fleet.generator.resent >= 1


def test_an_interrupted_group_goes_on_before_those_that_came_after_it(start, models):
    fleet, server = start(cache_tokens=16)  # one sample at a time
    rank_of(server).suspend()
    older, finished = fleet.start([Request((20,), seed, Sampling(30)) for seed in range(4)]), []
    busy_one([server])
    fleet.publish(fleet.spool(models[1], 1))
    newer = fleet.start(SHORT)
    wait_for(lambda: "loading" in server.get("/report"), "the update to begin", interval=0.02)
    for group in (older, newer):
        group.add_done_callback(finished.append)
    rank_of(server).resume()

    assert newer.result(120)[0].versions == [1] * 5
    assert older.result(120)[-1].versions == [1] * 30
    assert finished[0] is older


class Episode:
    def __init__(self, fleet, first_token):
        self._fleet, self._turn, self.tokens = fleet, fleet.new_turn(), [first_token] * 30

    def start_turn(self):
        return self._fleet.start([Request(self.tokens, 0, Sampling(5), keep=True)], self._turn)

    def take_turn(self):
        self.tokens = [*self.tokens, *self.start_turn().result(120)[0].token_ids, 7, 8]


def prefilled(servers):
    return [server.metric("prefilled_tokens_total") for server in servers]


def test_an_episodes_turns_go_to_the_server_that_keeps_its_tokens(start):
    fleet, *servers = start(2)
    episodes = [Episode(fleet, token) for token in range(4)]
    for episode in episodes + episodes[::-1] + episodes:
        episode.take_turn()
    assert prefilled(servers) == [2 * (30 + 3 + 3)] * 2

    for server in servers:
        rank_of(server).suspend()
    running = [episodes[0].start_turn() for _ in range(3)]  # although the other server is idle
    wait_for(lambda: sum(server.metric("running_samples") for server in servers) == 3, "the requests to arrive")
    home = busy_one(servers)
    assert home.metric("running_samples") == 3

    (other,) = set(servers) - {home}
    rank_of(other).resume()
    home.signal(signal.SIGKILL)
    assert len({tuple(each.result(120)[0].token_ids) for each in running}) == 1
    episodes[0].take_turn()
    (before,) = prefilled([other])
    episodes[0].take_turn()
    assert prefilled([other]) == [before + 3]


def test_only_the_groups_that_asked_last_are_remembered(start, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_HOMES", 2)
    fleet, *servers = start(2)
    first, second, third = (Episode(fleet, token) for token in range(3))
    for episode in (first, second, first, third, first):
        episode.take_turn()
    assert sum(prefilled(servers)) == 3 * 30 + 2 * 3
    assert list(fleet.dispatcher._homes) == [2, 0]


@pytest.mark.parametrize("answered", [False, True])
def test_a_cancelled_call_gives_its_server_back(answered):
    async def run(ours, theirs):
        bookings = Bookings(ours)

        async def book():
            async with bookings.server_for(Turn(0, (0, 0)), 1, keep=True):
                await asyncio.Event().wait()

        booking = asyncio.create_task(book())
        booked = Booked((await theirs.receive()).number, "server", (0, 0))
        if answered:  # but it has not woken up yet
            bookings._waiting.pop(booked.number).set_result(booked)
        else:
            theirs.send(booked)
        booking.cancel()
        listening = asyncio.create_task(bookings.run())
        assert await asyncio.wait_for(theirs.receive(), 60) == booked
        listening.cancel()

    async def with_channels():
        with ExitStack() as stack:
            await run(*(stack.enter_context(closing(Channel(link))) for link in Link.pair()))

    asyncio.run(with_channels())


class Lossy:
    """Passes connections on to a server, but swallows the first request to generate and never answers it."""

    def __init__(self, stack):
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._stack, self.swallowed = stack, False

    def __call__(self, address):
        threading.Thread(target=self._accept, args=(int(address.partition(":")[2]),), daemon=True).start()
        return f"127.0.0.1:{self._listener.getsockname()[1]}"

    def _accept(self, port):
        with suppress(OSError):
            while client := self._stack.enter_context(self._listener.accept()[0]):
                if client.recv(64, socket.MSG_PEEK).startswith(b"POST /generate") and not self.swallowed:
                    self.swallowed = True
                    continue
                server = self._stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


def test_a_request_lost_on_its_way_to_a_healthy_server_is_sent_again(start):
    with ExitStack() as stack:
        fleet, _ = start(fleet_timeout=3, through=(network := Lossy(stack)))
        assert len(fleet.generate(SHORT)[0].token_ids) == 5
        assert network.swallowed and fleet.generator.resent >= 1


def test_work_waits_for_a_server_that_joins_later(tmp_path, models):
    (port,) = free_ports(1)
    with closing(Server(server_spec(), tmp_path)) as late:
        names = [f"127.0.0.1:{port}"]
        with closing(Fleet(names, tmp_path)) as fleet:
            fleet.publish(fleet.spool(models[0], 3))
            running = fleet.start(SHORT)
            assert state_of(late).serving is None
            names.append(f"localhost:{late.port}")
            assert running.result(120)[0].versions == [3] * 5


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_backend_that_is_not_installed_is_named_with_the_fix(tmp_path, models, monkeypatch, backend):
    monkeypatch.delenv(f"RLJOB_{backend.upper()}_PYTHON", raising=False)
    spec = server_spec(f"{backend}.d1+d1")
    with closing(Server(spec, tmp_path)) as server, closing(Fleet([server.address], tmp_path)) as fleet:
        fleet.publish(fleet.spool(models[0], 0))
        failure = server.failure()
    assert failure.reason == "NoBackend"
    assert f"RLJOB_{backend.upper()}_PYTHON" in str(failure)


@pytest.mark.parametrize(
    ("allocation", "fields", "message"),
    [
        ("hf.d1+d1", {"generation": {"args": ["--x"]}}, "takes none"),
        ("vllm.d1+d1", {"generation": {"args": ["--x", "--host=0.0.0.0"]}}, r"args\[1\]: remove --host"),
        ("sglang.d1+d1", {"generation": {"args": ["--tp_size", "2"]}}, "spec.allocation"),
        ("vllm.d1+d1", {"sampling": {"temperature": 3.0}}, "0.01 to 2"),
        ("sglang.d1+d1", {"sampling": {"topK": 5, "topP": 0.5}}, "Keep one of the two"),
    ],
)
def test_settings_that_would_not_mean_what_they_say_are_refused(allocation, fields, message):
    with pytest.raises(ManifestError, match=message):
        make_plan(server_spec(allocation, **fields))
