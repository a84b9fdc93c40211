"""`rljob dashboard`."""

import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rljob.commands.options import Context, Kubeconfig
from rljob_api.errors import UserError

if TYPE_CHECKING:
    from rljob_operator.jobs.source import Source

_LOOPBACK, _PORT = "127.0.0.1", 8470
DEFAULT_URL = f"http://{_LOOPBACK}:{_PORT}/"


def dashboard(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FOLDER]...", help="Output folders, or folders of them. Left out: the cluster."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback. 0 takes any free one.")] = _PORT,
    open_browser: Annotated[bool, typer.Option("--open", help="Open it in the browser.")] = False,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="Left out: all that you may see.")] = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Serve the dashboard on this machine, for the cluster or for local output folders."""
    from aiohttp import web

    from rljob_operator.dashboard import for_this_machine

    source = folder_source(folders) if folders else _cluster_source(namespace, context, kubeconfig)
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise UserError(f"--port: {port} cannot be used: {os.strerror(error.errno or 0)}. Choose another.") from None
    url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/"
    print(f"The dashboard is at {url}", flush=True)
    if open_browser:
        typer.launch(url)
    web.run_app(for_this_machine(source), sock=listener, print=None, access_log=None, shutdown_timeout=1)


def folder_source(folders: list[Path]) -> "Source":
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Name one that `rljob run` wrote to, such as outputs.")
    try:
        from rljob.folders import FolderSource
    except ImportError as error:
        raise UserError(f"Reading output folders needs {error.name}. Run: pip install {error.name}") from None
    return FolderSource(folders)


def _cluster_source(namespace: str | None, context: str | None, kubeconfig: str | None) -> "Source":
    from rljob_operator.jobs.cluster import ClusterSource
    from rljob_operator.kube.client import Kube

    try:
        return ClusterSource(Kube.from_kubeconfig(context, kubeconfig), namespace)
    except UserError as error:
        raise UserError(f"{error}\nFor local runs, name their folder: rljob dashboard outputs") from None
