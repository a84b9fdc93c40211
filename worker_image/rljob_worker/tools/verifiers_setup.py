"""Makes a `verifiers` environment from a manifest, and refuses what could not be trained on or would run bare."""

import copy
import inspect
import os
import sys
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import SubprocessRuntime
from verifiers.v1.utils.compile import validate_pairing

from rljob_api.errors import UserError
from rljob_api.spec.agent import EnvironmentSpec
from rljob_worker.runtime.user_code import describe_error

_SET_BY_THE_JOB = {
    "model": "the job trains its own. For another model, give this agent a `client` too",
    "sampling": "the job decides that. Use spec.sampling",
    "retries": "a failed attempt would be trained on with the next one's reward. Remove it",
}
_prepare_with_uv = SubprocessRuntime.prepare_uv_script


def load(spec: EnvironmentSpec, field: str, max_turns: int) -> tuple[Any, list[Any], str]:
    """Gives the environment, its tasks, and the name of the agent that our model plays."""
    SubprocessRuntime.prepare_uv_script = _prepare_script
    # A taskset may lie beside the manifest. Its tool servers start in another folder.
    sys.path.insert(0, os.getcwd())
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.getcwd(), os.environ.get("PYTHONPATH"))))
    try:
        return _load(spec, field, max_turns)
    except UserError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ("args", *(["select"] if error.title == "SelectConfig" else []), *first["loc"])))
        hint = "`args` takes `select`, and what verifiers has under [env], such as `taskset` and `agent`."
        raise _invalid(f"{field}.{place}: {first['msg']}. {hint}") from None
    except Exception as error:
        raise _invalid(f"{field}: loading {spec.id} raised {describe_error(error)}") from None


def _load(spec: EnvironmentSpec, field: str, max_turns: int) -> tuple[Any, list[Any], str]:
    _check_package(spec.id or "", f"{field}.id")
    args = copy.deepcopy(spec.args)
    select = vf.SelectConfig.model_validate(args.pop("select", {}))
    if args.setdefault("taskset", {}).setdefault("id", spec.id) != spec.id:
        raise _invalid(f"{field}.args.taskset.id: `id` names the taskset already. Remove it.")
    config = vf.resolve_env_config(args)
    agents = {name: agent for name, agent in config if isinstance(agent, vf.AgentConfig)}
    trained = [name for name, agent in agents.items() if agent.client is None]
    if len(trained) != 1:
        fix = "Give each of the others a `client` and a `model`, and that one none"
        raise _invalid(f"{field}.args: the job's model must play exactly one of {', '.join(agents)}. {fix}.")
    (player,) = trained
    for setting in _SET_BY_THE_JOB.keys() & spec.args.get(player, {}):
        raise _invalid(f"{field}.args.{player}.{setting}: {_SET_BY_THE_JOB[setting]}.")
    if "retries" in spec.args:
        raise _invalid(f"{field}.args.retries: {_SET_BY_THE_JOB['retries']}.")

    taskset = vf.load_taskset(config.taskset).select(select)
    if not taskset.bounded:
        raise _invalid(f"{field}.args.select.limit: {spec.id} makes tasks without end. Say how many to take.")
    if not (tasks := list(taskset)):
        raise _invalid(f"{field}.args: {spec.id} has no tasks with these settings. Change `select` or `taskset`.")

    agents = {name: _placed(agent, config, tasks, f"{field}.args.{name}") for name, agent in agents.items()}
    # Stopped by verifiers itself, an episode that is out of turns is still scored.
    turns = min(max_turns, agents[player].max_turns or max_turns)
    agents[player] = agents[player].model_copy(update={"max_turns": turns, "retries": vf.RetryConfig()})
    return vf.load_environment(config.model_copy(update=agents)), tasks, player


def _check_package(name: str, field: str) -> None:
    try:
        package = vf.import_taskset(name)
    except ModuleNotFoundError as error:
        missing = getattr(error.__cause__, "name", None) or error.name or name
        fix = "Install it, or add it to spec.packages or spec.image"
        if missing.startswith("verifiers."):
            raise _too_old(name, field) from None
        raise _invalid(f"{field}: `{missing}` is not installed. {fix}.") from None
    except (ImportError, AttributeError) as error:
        if error.name == "verifiers" or getattr(error, "obj", None) is sys.modules["verifiers"]:
            raise _too_old(name, field) from None
        raise
    if hasattr(package, "load_environment") and not hasattr(package, "__all__"):
        raise _too_old(name, field)


def _placed(agent: Any, config: Any, tasks: list[Any], field: str) -> Any:
    """Left alone, verifiers would give the model a shell in a hosted sandbox, and open a public tunnel to this pod."""
    named = "runtime" in agent.model_fields_set
    runtime = agent.runtime if named else vf.SubprocessConfig()
    harness = agent.harness or vf.default_agent_harness(config.taskset.id)
    if runtime.type == "subprocess" and not agent.harness and harness.id == "bash":
        harness = vf.harness_config_type("null")(id="null")
    if not named and (vf.load_harness(harness).EXECUTES_CODE or _uses_runtime(tasks)):
        raise _invalid(
            f"{field}.runtime: {config.taskset.id} runs programs, which may be the model's. Say where: in a container, "
            "such as {type: docker} or {type: prime}, or with no isolation at all in {type: subprocess}."
        )
    validate_pairing(vf.load_harness(harness), vf.Task, runtime)
    return agent.model_copy(update={"runtime": runtime, "harness": harness})


def _uses_runtime(tasks: list[Any]) -> bool:
    for task in {type(task): task for task in tasks}.values():
        own = [getattr(task, n) for n in ("setup", "finalize") if getattr(type(task), n) is not getattr(vf.Task, n)]
        hooks = [*own, *task.hooks("reward"), *task.hooks("metric")]
        if task.NEEDS_CONTAINER or any("runtime" in inspect.signature(hook).parameters for hook in hooks):
            return True
    return any(task.data.image for task in tasks)


async def _prepare_script(runtime: Any, script: str | bytes, *arguments: Any, **keywords: Any) -> Any:
    """uv would download the chat loop's packages in every pod. They are verifiers' own, so this Python has them."""
    if script != CHAT_PROGRAM_SOURCE:
        return await _prepare_with_uv(runtime, script, *arguments, **keywords)
    await runtime.write(".chat-loop.py", CHAT_PROGRAM_SOURCE.encode())
    return [sys.executable, "-P", ".chat-loop.py"]


def _too_old(name: str, field: str) -> UserError:
    fix = "Use a release of it that exports a Taskset, or call it from agent.program"
    return _invalid(f"{field}: {name} is written for `load_environment`, which verifiers 0.4 no longer has. {fix}.")


def _invalid(message: str) -> UserError:
    return UserError(message, "InvalidAgent")
