"""Which layouts and options each training backend accepts. Checked by the plan, so without torch."""

from rljob_api.allocation import Layout
from rljob_api.errors import ManifestError
from rljob_api.spec.models import ModelSpec


def check_backend(field: str, backend: str, layout: Layout, model: ModelSpec) -> list[str]:
    """Refuses what the backend cannot do and returns warnings for what it will do differently."""
    if backend == "hf" and layout.devices > 1:
        raise ManifestError(f"{field}.backend: hf runs on one device, but {layout} takes {layout.devices}. Use fsdp.")
    return []
