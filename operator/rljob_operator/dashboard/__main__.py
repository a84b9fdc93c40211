"""The dashboard in a cluster. It is given the API server's address and certificate, and no credentials."""

import argparse

from aiohttp import web

from rljob_operator.dashboard.server import for_viewers
from rljob_operator.kube.client import Kube


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rljob_operator.dashboard", description=__doc__)
    parser.add_argument("--server", default="https://kubernetes.default.svc", help="The API server.")
    parser.add_argument("--ca-file", required=True, help="The authority that signed its certificate.")
    parser.add_argument("--host", help="The address to listen on. Left out: all.")
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    application = for_viewers(Kube.without_credentials(options.server, options.ca_file))
    web.run_app(application, host=options.host, port=options.port, access_log=None)


if __name__ == "__main__":
    main()
