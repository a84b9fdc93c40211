"""Has the official dynamic client speak plain dicts.

The typed models would drop template fields that are newer than they are, and cost more time than the requests.
"""

from collections.abc import Mapping
from typing import Any

WHOLE = "application/json"
METADATA_OF_ONE = f"{WHOLE};as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
METADATA_OF_EACH = f"{WHOLE};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


def plain_options(method: str, query: Mapping[str, Any], headers: dict[str, str]) -> dict[str, Any]:
    """The query has the API's own names. The client's keywords lack some, and a misspelt one is silently dropped."""
    patch = "application/apply-patch+yaml" if "fieldManager" in query else "application/merge-patch+json"
    return {
        "query_params": [(name, value) for name, value in query.items() if value is not None],
        "header_params": headers,
        "content_type": patch if method == "PATCH" else WHOLE,
        "serializer": lambda client, body: body,
    }
