"""A job's tokens are derived from the operator's key.

So the operator never reads a job's Secret, and one that it makes again holds the tokens that running pods have.
"""

import base64
import hmac
import secrets

from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.kinds import SECRETS


async def load_key(api: AsyncKube, namespace: str, name: str, key: bytes | None = None) -> bytes:
    """The stored key. If there is none, `key` or else a new one is stored.

    Made by the chart, it would change each time that a GitOps tool renders it.
    """
    while (secret := await api.get(SECRETS, namespace, name)) is None:
        content = {"key": base64.b64encode(key or secrets.token_hex(32).encode()).decode()}
        metadata = {"namespace": namespace, "name": name}
        await api.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": content})
    return base64.b64decode(secret["data"]["key"])


def read_token(key: bytes, job_uid: str) -> str:
    return _derive(key, job_uid)


def full_token(key: bytes, job_uid: str) -> str:
    return _derive(key, f"token/{job_uid}")


def key_id(key: bytes) -> str:
    """Tells keys apart, and gives nothing of them away."""
    return _derive(key, "id")[:16]


def _derive(key: bytes, purpose: str) -> str:
    return hmac.new(key, purpose.encode(), "sha256").hexdigest()
