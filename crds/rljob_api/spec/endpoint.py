"""The fields of a part that may be a service of the user's: a reward, or a teacher."""

from pydantic import Field

from rljob_api.spec.base import FieldError, Section

CONCURRENT_REQUESTS = 32


class EndpointSpec(Section):
    url: str | None = Field(
        None,
        max_length=2048,
        description="Where an http reward is posted, or the base of an OpenAI-compatible API, such as http://host/v1.",
    )
    model: str | None = Field(None, min_length=1, max_length=1024, description="The model's name in that API.")
    token_env: str | None = Field(
        None, min_length=1, max_length=253, description="The environment variable that holds the url's bearer token."
    )
    retries: int = Field(4, ge=0, le=100, description="How often a request that may pass later is sent again.")

    def check_url(self, example: str) -> None:
        if not (self.url or "").startswith(("http://", "https://")):
            raise FieldError("url", f"must start with http:// or https://, as {example} does.")

    def check_api(self) -> None:
        self.check_url("http://host/v1")
        if not self.model:
            raise FieldError("model", "is required. Give the name under which the url serves it.")
