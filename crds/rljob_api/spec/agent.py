"""`spec.agent`: who decides an episode's next turn."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_camel

from rljob_api.spec.base import FieldError, ImportPath, Section
from rljob_api.spec.sandbox import SandboxLimits

# Among an episode's rewards: what its environment or its program gave.
AGENT_REWARD = "agent"
_CALL_SECONDS = 60.0

# A field that a type would ignore is refused.
_TOOL_FIELDS = {"python": {"function"}, "sandbox": {*SandboxLimits.model_fields}, "mcp": {"command", "url"}}
_ENVIRONMENT_FIELDS = {"python": {"factory", "args"}, "openenv": {"url"}, "verifiers": {"id", "args"}}


def _check_fields(section: Any, fields: dict[str, set[str]]) -> None:
    for field in sorted(section.model_fields_set - fields[section.type] - {"type", "name", "timeout_seconds"}):
        users = ", ".join(kind for kind, names in fields.items() if field in names)
        raise FieldError(to_camel(field), f"the type {section.type} has no such field. Remove it; it is for {users}.")
    if section.url is not None and not section.url.startswith(("http://", "https://")):
        raise FieldError("url", "must start with http:// or https://.")


class ToolSpec(SandboxLimits):
    type: Literal["python", "sandbox", "mcp"] = Field(description="A function, a Python interpreter, or an MCP server.")
    timeout_seconds: float | None = Field(
        None, gt=0, le=86400, description="How long one call may take. Left out: 10 for the sandbox, else 60."
    )
    function: ImportPath | None = Field(None, description="python: the function, as `module:attribute`.")
    command: list[str] = Field([], max_length=128, description="mcp: starts a server that talks on standard input.")
    url: str | None = Field(None, max_length=2048, description="mcp: the address of a server that is running.")

    @property
    def timeout(self) -> float:
        return super().timeout if self.type == "sandbox" else self.timeout_seconds or _CALL_SECONDS

    @model_validator(mode="after")
    def _check_fields_of_type(self) -> Self:
        _check_fields(self, _TOOL_FIELDS)
        if self.type == "python" and not self.function:
            raise FieldError("function", "is required. Name it as `module:attribute`, such as my_tools:search.")
        if self.type == "mcp" and bool(self.command) == bool(self.url):
            raise FieldError("command", "give either this or url.")
        return self


class EnvironmentSpec(Section):
    type: Literal["python", "openenv", "verifiers"] = Field(description="The kind of environment.")
    name: str | None = Field(
        None, min_length=1, max_length=253, description="What a row's `environment` column calls it, among several."
    )
    timeout_seconds: float = Field(_CALL_SECONDS, gt=0, le=86400, description="How long one call to it may take.")
    factory: ImportPath | None = Field(None, description="python: what makes one, as `module:attribute`.")
    url: str | None = Field(None, max_length=2048, description="openenv: the server's address.")
    id: str | None = Field(None, min_length=1, max_length=512, description="verifiers: the installed environment.")
    args: dict[str, Any] = Field({}, description="python: keyword arguments for making it. verifiers: its settings.")

    @model_validator(mode="after")
    def _check_fields_of_type(self) -> Self:
        _check_fields(self, _ENVIRONMENT_FIELDS)
        for field in _ENVIRONMENT_FIELDS[self.type] - {"args"}:
            if not getattr(self, field):
                raise FieldError(field, f"is required for the type {self.type}.")
        if self.type == "verifiers" and "timeout_seconds" in self.model_fields_set:
            raise FieldError("timeoutSeconds", "verifiers runs the whole episode. Use agent.timeoutSeconds.")
        return self


class AgentSpec(Section):
    tools: list[ToolSpec] = Field([], max_length=128, description="What the model may call in every episode.")
    environments: list[EnvironmentSpec] = Field(
        [], max_length=128, description="Each episode gets a new one, with tools and a reward of its own."
    )
    program: ImportPath | None = Field(
        None, description="Your agent, which is given an OpenAI-compatible endpoint. Instead of tools and environments."
    )
    max_turns: int = Field(16, ge=1, le=1 << 16, description="How often the model may answer in an episode.")
    max_tokens: int | None = Field(
        None, ge=2, description="An episode's whole length, with its prompt. Left out: the model's context."
    )
    timeout_seconds: float = Field(
        600.0, gt=0, le=1 << 20, description="How long an episode may take, apart from waiting for the model."
    )
    concurrency: int = Field(
        256, ge=1, le=4096, description="Episodes under way at once in one process. A group always starts whole."
    )

    @property
    def code(self) -> list[str]:
        """Each `module:attribute` that it names."""
        named = [self.program, *(tool.function for tool in self.tools), *(e.factory for e in self.environments)]
        return list(filter(None, named))

    @property
    def gives_rewards(self) -> bool:
        return bool(self.program or self.environments)

    def calls_the_model(self, environment: int | None) -> bool:
        """Whether an episode in that place of `environments` is given an endpoint, rather than run call by call."""
        return bool(self.program) if environment is None else self.environments[environment].type == "verifiers"

    @model_validator(mode="after")
    def _check_ways_in(self) -> Self:
        if self.program and (self.tools or self.environments):
            raise FieldError("program", "brings its own tools. Remove it, or remove tools and environments.")
        if self.tools and any(environment.type == "verifiers" for environment in self.environments):
            raise FieldError("tools", "a verifiers environment offers only its own. Remove them, or add them to it.")
        if not (self.program or self.tools or self.environments):
            raise FieldError("tools", "an agent needs tools, environments or a program. Add one, or remove agent.")
        for index in [index for index, tool in enumerate(self.tools) if tool.type == "sandbox"][1:]:
            raise FieldError(f"tools[{index}]", "there is a sandbox already. Keep one.")
        names = [environment.name for environment in self.environments]
        for index, name in enumerate(names if len(names) > 1 else ()):
            if name is None or name in names[:index]:
                raise FieldError(f"environments[{index}].name", "each of several needs a name of its own.")
        return self
