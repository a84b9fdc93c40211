"""`rljob init`."""

from pathlib import Path
from typing import Annotated

import typer

from rljob_api.errors import UserError


def init(
    algorithm: Annotated[
        str, typer.Argument(metavar="ALGORITHM", help="grpo, ppo, onlineDpo, distill, sft, dpo, rewardModel or eval.")
    ],
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="A new file. Left out: print it.")] = None,
    name: Annotated[str | None, typer.Option("--name", help="The job's name.")] = None,
) -> None:
    """Write a commented manifest to start from. It runs as it is, on a CPU too."""
    from rljob.starter import starter_manifest

    text = starter_manifest(algorithm, name)
    if file is None:
        print(text, end="")
        return
    try:
        with file.open("x") as new:
            new.write(text)
    except OSError as error:
        raise UserError(f"{file} was not written: {error.strerror}. Name a new file.") from None
    print(f"Wrote {file}. Next: `rljob run {file}` here, or `rljob submit {file}` to a cluster.")
