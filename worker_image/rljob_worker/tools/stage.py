"""One episode's process. Its calls run on the main thread, where an alarm can interrupt them."""

import asyncio
import inspect
import logging
import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

from rljob_api.errors import UserError
from rljob_worker.runtime.user_code import describe_error, own_traceback
from rljob_worker.tools.base import Broken, Environment, Program, Toolbox
from rljob_worker.tools.episode import EndEpisode, EpisodeFacts, begin_episode
from rljob_worker.tools.equipment import Equipment, Maker
from rljob_worker.tools.messages import Offer, Result

_log = logging.getLogger(__name__)
_Box = TypeVar("_Box", bound=Toolbox)


class _Late(BaseException):
    """No Exception, so that a tool's own handlers let it pass."""


class Stage:
    """Its public methods are what can be asked of it."""

    def __init__(self, equipment: Equipment, closing: ExitStack) -> None:
        self._equipment, self._closing = equipment, closing
        self._toolboxes: dict[int | None, Toolbox] = {}
        self.environment: Environment | Program | None = None
        self._environment_seconds = 0.0

    def describe(self) -> list[list[Offer]]:
        """The tools of an episode in each environment, or of one in none."""
        common = [offer for index, maker in self._equipment.toolboxes.items() for offer in self._offers(maker, index)]
        return [common + self._offers(maker, None) for maker in self._equipment.environments] or [common]

    def begin(self, facts: EpisodeFacts, environment: int | None) -> str:
        """Gives the environment's first observation."""
        begin_episode(facts)
        if environment is None:
            return ""
        maker = self._equipment.environments[environment]
        with _not_the_models_fault("making or resetting the environment"):
            self.environment = self._toolboxes[None] = self._make(maker)
            assert not isinstance(self.environment, Program)
            self._environment_seconds = maker.timeout
            observation = self.run(partial(self.environment.reset, facts.row), maker.timeout)
        if not isinstance(observation := _joined(observation), str | None):
            raise Broken(f"`reset` returned {observation!r:.80}. It must return text or None")
        return observation or ""

    def call(self, offer: Offer, arguments: dict[str, Any]) -> Result:
        with _not_the_models_fault(f"getting the tool `{offer.name}` ready"):
            if offer.toolbox is not None and offer.toolbox not in self._toolboxes:
                self._toolboxes[offer.toolbox] = self._make(self._equipment.toolboxes[offer.toolbox])
            tools = {tool.name: tool for tool in self.run(self._toolboxes[offer.toolbox].tools, offer.timeout)}
            function = tools[offer.name].function
        try:
            return Result(str(_joined(self.run(partial(function, **arguments), offer.timeout))))
        except EndEpisode as end:
            return Result(str(end), ends_episode=True)
        except Broken:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return Result.of_error(str(error) or type(error).__name__)

    def reward(self) -> float | None:
        assert not isinstance(self.environment, Program)
        with _not_the_models_fault("the environment's reward"):
            return _number(self.run(self.environment.reward, self._environment_seconds)) if self.environment else None

    def play(self, facts: EpisodeFacts, environment: int | None, base_url: str, api_key: str) -> float | None:
        begin_episode(facts)
        with _not_the_models_fault("the program" if environment is None else "the environment"):
            program = self._equipment.program
            if environment is not None:
                self.environment = self._make(self._equipment.environments[environment])
                assert isinstance(self.environment, Program)
                program = self.environment.play
            return _number(self.run(partial(program, row=facts.row, base_url=base_url, api_key=api_key)))

    def run(self, function: Callable[[], Any], seconds: float = 0) -> Any:
        """Outside of the loop, so that a plain function may call asyncio.run itself."""
        task = None
        try:
            with _alarm(seconds):
                if inspect.isawaitable(result := function()):
                    task = asyncio.ensure_future(result, loop=self._loop)
                    return self._loop.run_until_complete(task)
                return result
        except _Late:
            raise TimeoutError(f"it timed out after {seconds:g} s") from None
        finally:
            if task and not task.done():
                task.cancel()
                self._loop.run_until_complete(asyncio.wait([task], timeout=1))

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def _make(self, maker: Maker[_Box]) -> _Box:
        made: _Box = self.run(maker.make, maker.timeout)
        self._closing.callback(self._close, made, maker)
        return made

    def _close(self, made: Toolbox, maker: Maker[Toolbox]) -> None:
        try:
            self.run(made.close, maker.timeout)
        except Exception as error:
            _log.warning("Closing %s raised %s", maker.field, describe_error(error))

    def _offers(self, maker: Maker[Toolbox], toolbox: int | None) -> list[Offer]:
        try:
            tools = self.run(self._make(maker).tools, maker.timeout)
            return [Offer(tool.schema(), maker.timeout, toolbox) for tool in tools]
        except (UserError, Broken) as error:
            raise UserError(f"{maker.field}: {error}", "InvalidAgent") from None
        except (Exception, SystemExit) as error:
            raise UserError(f"{maker.field}: setting it up raised {describe_error(error)}", "InvalidAgent") from None


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise _Late

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def _not_the_models_fault(work: str) -> Iterator[None]:
    try:
        yield
    except Broken:
        raise
    except (Exception, SystemExit) as error:
        _log.warning("%s raised:\n%s", work, own_traceback(error))
        raise Broken(f"{work} raised {describe_error(error)}") from None


def _joined(content: Any) -> Any:
    """The text of a list of content blocks. Anything else stays as it is."""
    kinds = (
        [block.get("type") if isinstance(block, dict) else None for block in content] if type(content) is list else []
    )
    if not kinds or not all(kind in ("text", "image") for kind in kinds):
        return content
    if "image" in kinds:
        raise Broken("a tool or `reset` returned an image. Only text is supported")
    return "".join(str(block["text"]) for block in content) if all("text" in block for block in content) else content


def _number(reward: Any) -> float | None:
    if reward is not None and not (hasattr(reward, "__float__") and math.isfinite(reward)):
        raise Broken(f"the reward is {reward!r:.80}. It must be a finite number, or None")
    return None if reward is None else float(reward)
