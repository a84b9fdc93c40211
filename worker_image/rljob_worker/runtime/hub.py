"""A model's files from the Hugging Face hub or its cache, with errors that say whether a retry could help."""

from pathlib import Path

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub import errors as hub_errors

from rljob_api.errors import UserError
from rljob_api.spec.models import ModelSource
from rljob_worker.runtime.outages import may_pass, wait_out

_WEIGHTS = ("*.safetensors", "*.bin")
_TOKENIZER = ("tokenizer*", "vocab*", "*.model", "*.tiktoken")
_PROBE_SECONDS = 30


def is_on_hub(source: ModelSource) -> bool:
    path = source.path
    if path is None or path.startswith(("/", ".", "~")) or "://" in path:
        return False
    return path.count("/") <= 1 and not Path(path).exists()


def from_hub(source: ModelSource, field: str, patterns: list[str]) -> Path:
    """The snapshot's folder, which is named after its commit."""
    return wait_out(lambda: _snapshot(str(source.path), source.revision, field, patterns))


def outage_behind(error: BaseException | None) -> str | None:
    """What is wrong with the hub or the way to it, however the libraries have wrapped that."""
    outage = None
    while error is not None:
        if isinstance(error, hub_errors.OfflineModeIsEnabled):
            return None
        if isinstance(error, hub_errors.HfHubHTTPError):
            return f"HTTP status {error.response.status_code}" if may_pass(error.response.status_code) else None
        # By name, since the hub's client has changed its HTTP library between releases.
        if {kind.__name__ for kind in type(error).__mro__} & {"TransportError", "ConnectionError", "TimeoutError"}:
            outage = f"{type(error).__name__}: {error}"
        error = error.__cause__ or error.__context__
    return outage


def outage_now(name: str, kind: str) -> str | None:
    """Asks the hub, for where a library has hidden an outage behind its cache or another error."""
    try:
        if not constants.HF_HUB_OFFLINE:
            HfApi().repo_info(name, repo_type=kind, timeout=_PROBE_SECONDS)
    except Exception as error:
        return outage_behind(error)
    return None


def _snapshot(name: str, revision: str | None, field: str, patterns: list[str]) -> Path:
    try:
        folder = Path(str(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"])))
        # In an outage it gives whatever the cache has.
        needed = _TOKENIZER if "*.json" in patterns else _WEIGHTS if "config.json" not in patterns else ("*",)
        if _holds(folder, needed) or not (outage := outage_now(name, "model")):
            return folder
    except hub_errors.GatedRepoError:
        problem = f"path: {name} is gated. Accept its terms on the hub, and give the job an HF_TOKEN that has access."
        raise UserError(f"{field}.{problem}", "ModelGated") from None
    except hub_errors.RevisionNotFoundError:
        problem = f"revision: {name} has no branch, tag or commit {revision}. Correct it, or leave it out."
        raise UserError(f"{field}.{problem}", "ModelNotFound") from None
    except Exception as error:
        # A cache that transformers filled lacks the small files that a model does not need, and will do. One without
        # weights is a download that was cut short.
        cached = getattr(error, "snapshot_path", None)
        if cached and (_is_offline(error) or ("*.json" in patterns and _holds(Path(cached), _WEIGHTS))):
            return Path(cached)
        if _is_offline(error):
            problem = f"path: {name} is not in the cache, and HF_HUB_OFFLINE is set. Cache it, or name a folder."
            raise UserError(f"{field}.{problem}", "ModelNotFound") from None
        if _is_refusal(error) or _is_refusal(error.__cause__):
            problem = (
                f"path: {name} is neither a folder here nor a model on the hub. "
                "Correct the name, or give the job an HF_TOKEN if the model is private."
            )
            raise UserError(f"{field}.{problem}", "ModelNotFound") from None
        if not (outage := outage_behind(error)) and not isinstance(error, hub_errors.LocalEntryNotFoundError):
            raise
        outage = outage or str(error.__cause__ or error)
    raise ConnectionError(f"{field}.path: {name} is not in the cache, and the hub is out of reach ({outage}).")


def _holds(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _is_offline(error: BaseException) -> bool:
    return isinstance(error.__cause__, hub_errors.OfflineModeIsEnabled)


def _is_refusal(error: BaseException | None) -> bool:
    if isinstance(error, hub_errors.HfHubHTTPError):
        return error.response.status_code in (400, 401, 403, 404)
    return isinstance(error, hub_errors.HFValidationError)
