import pytest

CODE = '''
import asyncio, os, pathlib, signal, subprocess, threading, time, urllib.request
from rljob_worker.tools import EndEpisode, current_episode

def echo(text: str):
    """Says it back.

    Args:
        text: Anything.
    """
    return text

async def act(what: str):
    """Does something.

    Args:
        what: Python.
    """
    result = eval(what)
    return await result if asyncio.iscoroutine(result) else result

def undocumented(text): ...

def end(text):
    raise EndEpisode(text)

def freeze():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM, signal.SIGTERM])
    time.sleep(1000)

def meet(count):
    """The first of a group waits until the others have made their second call."""
    if current_episode().sample == 0:
        while len(list(pathlib.Path().glob("second-*"))) < count:
            time.sleep(0.02)
    return current_episode().sample

def chat(row, base_url, api_key):
    request = urllib.request.Request(f"{base_url}/chat/completions", headers={"Authorization": f"Bearer {api_key}"})
    for _ in range(1 + 2 * current_episode().sample):
        urllib.request.urlopen(request, b'{"messages": [{"role": "user", "content": "Hi."}]}').close()
    return -3

class Counter:
    def __init__(self):
        self.total, self.lock, self.file = 0, threading.Lock(), pathlib.Path("none")

    def reset(self, prompt=None, start=0, **row):
        self.total = start
        self.file = pathlib.Path(f"open-{current_episode().id}")
        self.file.touch()
        return f" From {start}."

    def add(self, n: int):
        """Adds.

        Args:
            n: How many.
        """
        self.total += n
        return self.total

    async def _twice(self):
        return 2 * self.total

    @property
    def unready(self):
        raise LookupError("not yet")

    async def get_reward(self):
        return self.total

    def close(self):
        self.file.unlink(missing_ok=True)

class Other(Counter):
    def get_reward(self):
        return -1

async def of_environments(prompts, completions, environments, **_):
    assert all(isinstance(each, Counter) and not each.lock.locked() for each in environments)
    assert not hasattr(environments[0], "missing") and "total" in vars(environments[0])
    assert prompts[0][-1]["content"] == "Go. From 5."
    assert [sorted(message) for message in completions[0][1:]] == [["content", "name", "role"], ["content", "role"]]
    return [await each._twice() + len(environments) for each in environments]
'''


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The working directory, with the user's code in own.py."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(CODE)
    return tmp_path
