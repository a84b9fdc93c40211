"""What every section of the manifest shares."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

# `module:attribute`, where the module may also be the path of a .py file.
IMPORT_PATH_PATTERN = r"^[^:\s]+:[A-Za-z_][A-Za-z0-9_.]*$"
ImportPath = Annotated[str, Field(pattern=IMPORT_PATH_PATTERN, max_length=512)]


class Section(BaseModel):
    """camelCase in YAML, snake_case in Python. As in Kubernetes, no type is coerced and no unknown field passes."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    def as_written(self) -> dict[str, Any]:
        """The fields that were given, as JSON. Defaults stay out, since some rules ask whether a field was set."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)


class FieldError(ValueError):
    """Raised by a section's validator to blame one of its fields, given as a camelCase path from that section."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field
