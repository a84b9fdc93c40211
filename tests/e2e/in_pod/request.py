"""Reads a JSON list of [method, url, token] and prints the list of their HTTP statuses."""

import json
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def status(method, url, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with urlopen(Request(url, b"{}" if method == "POST" else None, headers, method=method), timeout=60) as reply:
            return reply.status
    except HTTPError as error:
        return error.code


if __name__ == "__main__":
    print(json.dumps([status(*call) for call in json.load(sys.stdin)]))
