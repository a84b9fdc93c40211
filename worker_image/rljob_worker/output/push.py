"""Uploads a model's folder to the Hugging Face hub. No torch here."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from rljob_api.errors import UserError
from rljob_api.spec.export import PushSpec
from rljob_worker.runtime.hub import outage_behind

# Loaders would prefer some of these to the files that are pushed.
_OF_AN_EARLIER_MODEL = ["model*.safetensors*", "adapter_model.safetensors", "adapter_config.json", "config.json"]


def prepare_repository(push: PushSpec, field: str) -> None:
    """Before the work, so that a token without access costs nothing."""
    api = HfApi()
    with _explained(push, field):
        api.create_repo(push.repository, private=push.private, exist_ok=True)
        api.auth_check(push.repository, write=True)
        if push.branch:
            api.create_branch(push.repository, branch=push.branch, exist_ok=True)


def push_folder(folder: Path, push: PushSpec, field: str, message: str) -> str:
    """Gives the commit's address."""
    with _explained(push, field):
        commit = HfApi().upload_folder(
            repo_id=push.repository,
            folder_path=folder,
            revision=push.branch,
            commit_message=message,
            delete_patterns=_OF_AN_EARLIER_MODEL,
        )
    return commit.commit_url


@contextmanager
def _explained(push: PushSpec, field: str) -> Iterator[None]:
    try:
        yield
    except OfflineModeIsEnabled:
        raise UserError(f"{field}: nothing can be pushed while HF_HUB_OFFLINE is set.", "PushRefused") from None
    except HFValidationError as error:
        raise UserError(f"{field}: {error}", "PushRefused") from None
    except Exception as error:
        if outage := outage_behind(error):
            raise ConnectionError(f"{field}: the hub is out of reach ({outage}).") from None
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if not isinstance(refusal, HfHubHTTPError):
            raise
        raise UserError(
            f"{field}: the hub refuses to write {push.repository} (HTTP status {refusal.response.status_code}: "
            f"{refusal.server_message or 'no reason given'}). Set HF_TOKEN to a token that may write it.",
            "PushRefused",
        ) from None
