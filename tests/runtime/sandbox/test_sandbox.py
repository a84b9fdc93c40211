import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rljob_api.errors import UserError
from rljob_api.spec.sandbox import SandboxLimits
from rljob_worker.runtime.sandbox import Ran, Sandbox, SandboxError
from tests.runtime.sandbox.limits import CHECKS
from tests.support.cluster.waiting import wait_for

pytestmark = pytest.mark.usefixtures("needs_sandbox")

PATIENT = SandboxLimits(timeout_seconds=600.0)
WAITS = "import os, time; open(f'pid-{os.getpid()}', 'w'); time.sleep(600)"
IMPORTS = """
from rljob_api.spec.sandbox import SandboxLimits
from rljob_worker.runtime.sandbox import Sandbox
"""


@pytest.fixture
def running_pid(tmp_path, monkeypatch):
    """Waits for a run of WAITS."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda: int(wait_for(lambda: list(tmp_path.glob("*/pid-*")), "the run", interval=0.02)[0].name[4:])


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_limits(check):
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        check(Path(folder))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import sys; print(input()); sys.exit(3)", Ran("é\n", "", "exit", 3)),
        ("import os; os.write(2, b'\\xff'); os.abort()", Ran("", "\ufffd", "signal", -signal.SIGABRT)),
        ("import signal; signal.raise_signal(signal.SIGTERM)", Ran("", "", "signal", -signal.SIGTERM)),
    ],
)
def test_a_run_says_how_it_ended(code, expected):
    assert Sandbox(PATIENT).run(code, "é") == expected


def test_a_traceback_shows_only_the_codes_own_lines():
    sandbox = Sandbox(PATIENT)
    assert sandbox.run("a = 1\nraise KeyError(a)").stderr.splitlines()[1:] == [
        '  File "<code>", line 2, in <module>',
        "    raise KeyError(a)",
        "KeyError: 1",
    ]
    assert [sandbox.run(code).exit_code for code in ("a = (", "\0", "'\ud800'")] == [1, 1, 1]


def test_runs_at_once_share_nothing():
    sandbox = Sandbox(PATIENT)
    code = "import os; open(input(), 'w'); print(*os.listdir(), hash('a'))"
    with ThreadPoolExecutor(8) as threads:
        names, hashes = zip(*threads.map(lambda n: sandbox.run(code, str(n)).stdout.split(), range(16)), strict=True)
    assert names == tuple(map(str, range(16))) and len(set(hashes)) == 1


def test_a_kill_from_outside_is_a_failure_of_ours_and_the_code_cannot_feign_one(running_pid):
    sandbox = Sandbox(PATIENT)
    with ThreadPoolExecutor() as threads, pytest.raises(SandboxError, match="killed from outside"):
        ran = threads.submit(sandbox.run, WAITS)
        assert Path(f"/proc/{running_pid()}/oom_score_adj").read_text() == "1000\n"
        os.kill(running_pid(), signal.SIGKILL)
        ran.result()
    for attempt in ("os.kill(os.getpid(), 9)", "signal.raise_signal(9)", "resource.setrlimit(0, (0, 0))"):
        assert sandbox.run(f"import os, resource, signal; {attempt}").exit_code == 1


def test_closing_ends_a_run(running_pid, tmp_path):
    sandbox = Sandbox(PATIENT)
    with ThreadPoolExecutor() as threads, pytest.raises(SandboxError, match="closed"):
        ran = threads.submit(sandbox.run, WAITS)
        pid = running_pid()
        sandbox.close()
        ran.result()
    assert not psutil.pid_exists(pid) and not list(tmp_path.iterdir())


def test_a_run_ends_with_a_worker_that_is_killed(running_pid):
    program = f"{IMPORTS}Sandbox(SandboxLimits(timeout_seconds=600.0)).run({WAITS!r})"
    with subprocess.Popen([sys.executable, "-c", program]) as worker:
        run = psutil.Process(running_pid())
        worker.kill()
    wait_for(lambda: not run.is_running() or run.status() == psutil.STATUS_ZOMBIE, "the run to end", interval=0.02)


def test_no_room_for_its_folder_is_a_failure_of_ours(tmp_path, monkeypatch):
    sandbox = Sandbox(PATIENT)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(SandboxError, match="No such file"):
        sandbox.run("")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("landlock_create_ruleset", "the kernel offers no Landlock"),
        ("landlock_restrict_self", "applying Landlock failed"),
        ("seccomp", "adding a seccomp filter failed"),
    ],
)
def test_it_refuses_where_the_kernel_lacks_a_part(call, cause):
    program = f"""{IMPORTS}
import errno, pyseccomp
pyseccomp.get_api()
kernel = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
kernel.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "{call}")
kernel.load()
Sandbox(SandboxLimits())
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "UserError: model-written code needs the sandbox" in said and cause in said


def test_it_refuses_on_another_system(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    with pytest.raises(UserError, match=r"this is Darwin.*virtual machine") as refusal:
        Sandbox(PATIENT)
    assert refusal.value.reason == "SandboxUnavailable"
