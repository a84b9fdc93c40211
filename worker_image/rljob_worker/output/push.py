"""Uploads a model's folder to the Hugging Face hub. No torch here."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from rljob_api.errors import UserError
from rljob_api.spec.export import PushSpec
from rljob_worker.runtime.hub import outage_behind
from rljob_worker.weights.files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, PROCESSOR_FILES, TOKENIZER_FILES

# Loaders would prefer these to the files that are pushed, or mix the two.
_OF_AN_EARLIER_MODEL = (
    *("model.safetensors", "model.safetensors.index.json", "model-[0-9]*.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-[0-9]*.bin"),
    *(CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG, PROCESSOR_FILES, *TOKENIZER_FILES, "additional_chat_templates/*"),
)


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
    api = HfApi()
    with _explained(push, field):
        earlier = filter(is_of_a_model, api.list_repo_files(push.repository, revision=push.branch))
        commit = api.upload_folder(
            repo_id=push.repository,
            folder_path=folder,
            revision=push.branch,
            commit_message=message,
            delete_patterns=list(map(glob.escape, earlier)),
        )
    return commit.commit_url


def is_of_a_model(file: str) -> bool:
    """Of the one at the top of a repository. In the client's own patterns, * would also reach into folders."""
    return any(PurePosixPath("/", file).match(f"/{pattern}") for pattern in _OF_AN_EARLIER_MODEL)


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
