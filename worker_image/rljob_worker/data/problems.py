"""What can be wrong with data."""

from rljob_api.errors import UserError


class DataError(UserError):
    def __init__(self, message: str, reason: str = "InvalidData") -> None:
        super().__init__(message, reason)


class BadRow(Exception):
    """What is wrong with one row. Whoever knows its file and line adds them."""
