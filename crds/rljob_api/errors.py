"""Errors that are the user's to mend. They are shown without a traceback and never retried."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The message names the cause and the fix. `reason` is its CamelCase name in a job's conditions."""

    def __init__(self, message: str, reason: str = "InvalidInput") -> None:
        super().__init__(message)
        self.reason = reason


class ManifestError(UserError):
    """A manifest that cannot run. Each line of the message starts with the field at fault."""

    def __init__(self, message: str, reason: str = "InvalidSpec") -> None:
        super().__init__(message, reason)


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelling, or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=0.7)
    return f"Did you mean `{by_lower_case[near[0]]}`?" if near else f"Use one of: {', '.join(by_lower_case.values())}."
