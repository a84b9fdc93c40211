"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ManifestFile = Annotated[Path, typer.Argument(metavar="FILE", help="The manifest.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Change a field, as in algorithm.klCoefficient=0.02. Repeatable."),
]
