"""``gradsight certs``: make a private authority and certificates."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    folder: Annotated[Path, typer.Argument(help="Where the files go. An authority that is there is used again.")],
    names: Annotated[list[str], typer.Argument(help="Each worker's id and each client's identity: bob alice me.")],
    days: Annotated[int, typer.Option(help="How long the certificates last.")] = 365,
) -> None:
    """Make a private certificate authority, and a certificate for each worker and client."""
    from gradsight.chain.workers.certificates import create_certificates

    new = create_certificates(folder, names, days)
    for name in dict.fromkeys(names):
        print(f"{name}: {'made' if name in new else 'kept'} {folder / name}.pem and {name}.key")
    print("Give each party ca.pem and its own two files. Keep ca.key to yourself: it can make any identity.")
