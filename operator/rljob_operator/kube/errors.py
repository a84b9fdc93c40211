"""What went wrong with a request, in one line: the client's own exceptions print headers and a traceback."""

import json
from typing import Any, Self

from rljob_api.errors import UserError


class ApiError(UserError):
    """A request that was refused, with its HTTP status. 503 also stands for one that got no answer."""

    def __init__(self, status: int, message: str, names_object: bool = False) -> None:
        super().__init__(message)
        self.status, self.names_object = status, names_object

    @classmethod
    def refused(cls, error: Any) -> Self:
        """From the ApiException of either flavour of the client."""
        try:
            reply = json.loads(error.body)
            return cls(error.status, str(reply["message"]), bool(reply.get("details")))
        except (ValueError, KeyError, TypeError):
            return cls(error.status, f"Kubernetes answered {error.status}: {(error.body or error.reason)[:200]}")

    @classmethod
    def unanswered(cls, host: str, cause: BaseException | str) -> Self:
        return cls(503, f"The Kubernetes API server at {host} cannot be reached: {str(cause) or type(cause).__name__}")
