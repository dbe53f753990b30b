"""The sources' own files: downloaded once, and checked on every use."""

import os
from pathlib import Path

import pandas as pd

BASE_URL = "https://raw.githubusercontent.com"
REGISTRY = Path(__file__).with_name("registry.tsv")


def fetch(name: str) -> list[Path]:
    """The files of a data set, in the registry's order. The cache is only written to if one is missing or damaged."""
    import pooch

    cache = Path(os.environ.get("CELLFERRY_DATA") or pooch.os_cache("cellferry")).expanduser().absolute()
    registry = pd.read_csv(REGISTRY, sep="\t")
    wanted = registry[registry["set"] == name]
    files = [(f"{BASE_URL}/{row.path}", cache / row.path, row.sha256) for row in wanted.itertuples()]
    try:
        return [Path(pooch.retrieve(url, sha256, file.name, file.parent)) for url, file, sha256 in files]
    except OSError as error:
        steps = "".join(
            f"\n  {url}\n    as {file}{' (the file there has a wrong checksum)' if file.exists() else ''}"
            for url, file, sha256 in files
            if not (file.exists() and pooch.file_hash(file) == sha256)
        )
        raise OSError(
            f"Could not download the data set {name!r} ({type(error).__name__}). "
            f"Set CELLFERRY_DATA to a folder that has it, or get each of these files elsewhere and save{steps}"
        ) from error
