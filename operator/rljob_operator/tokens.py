"""A job's read-only token is derived from the operator's key, so the operator never reads a job's Secret."""

import base64
import hmac
import secrets

from rljob_operator.api import SECRETS, Api


async def load_key(api: Api, namespace: str, name: str) -> bytes:
    """The first replica makes it. Made by the chart, it would change each time that a GitOps tool renders it."""
    while (secret := await api.get(SECRETS, namespace, name)) is None:
        metadata, content = {"namespace": namespace, "name": name}, {"key": secrets.token_hex(32)}
        await api.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": content})
    return base64.b64decode(secret["data"]["key"])


def read_token(key: bytes, job_uid: str) -> str:
    return hmac.new(key, job_uid.encode(), "sha256").hexdigest()
