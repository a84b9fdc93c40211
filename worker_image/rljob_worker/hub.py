"""A model's files from the Hugging Face hub or its cache, with errors that say whether a retry could help."""

from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download

from rljob_api.errors import UserError
from rljob_api.spec.models import ModelSource


def is_on_hub(source: ModelSource) -> bool:
    path = source.path
    if path is None or path.startswith(("/", ".", "~")) or "://" in path:
        return False
    return path.count("/") <= 1 and not Path(path).exists()


def from_hub(source: ModelSource, field: str, patterns: list[str]) -> Path:
    """The snapshot's folder, which is named after its commit."""
    name, revision = str(source.path), source.revision
    try:
        return Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])))
    except hub_errors.GatedRepoError:
        problem = f"path: {name} is gated. Accept its terms on the hub, and give the job an HF_TOKEN that has access."
        raise UserError(f"{field}.{problem}", "ModelGated") from None
    except hub_errors.RevisionNotFoundError:
        problem = f"revision: {name} has no branch, tag or commit {revision}. Correct it, or leave it out."
    except (hub_errors.HFValidationError, hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
        # A cache that transformers filled lacks the small files that a model does not need, and will do.
        cached = getattr(error, "snapshot_path", None)
        if cached and (_is_offline(error) or ("*.json" in patterns and Path(cached, "config.json").exists())):
            return Path(cached)
        if _is_offline(error):
            problem = f"path: {name} is not in the cache, and HF_HUB_OFFLINE is set. Cache it, or name a folder."
        elif _is_refusal(error) or _is_refusal(error.__cause__):
            problem = (
                f"path: {name} is neither a folder here nor a model on the hub. "
                "Correct the name, or give the job an HF_TOKEN if the model is private."
            )
        else:
            message = (
                f"{field}.path: {name} is not in the cache, and the hub is out of reach: {error.__cause__ or error}"
            )
            raise ConnectionError(message) from None
    raise UserError(f"{field}.{problem}", "ModelNotFound")


def _is_offline(error: BaseException) -> bool:
    return isinstance(error.__cause__, hub_errors.OfflineModeIsEnabled)


def _is_refusal(error: BaseException | None) -> bool:
    if isinstance(error, hub_errors.HfHubHTTPError):
        return error.response.status_code in (400, 401, 403, 404)
    return isinstance(error, hub_errors.HFValidationError)
