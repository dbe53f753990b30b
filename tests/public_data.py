"""Lets a test use `cf.datasets` without reaching the internet unasked."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pooch
import pytest
import requests

OPT_IN = "CELLFERRY_TEST_DOWNLOAD"


@contextmanager
def cached_or_skipped():
    """A file in the cache is used. One that it lacks skips the test, unless downloads are allowed and work."""
    retrieve = pooch.retrieve

    def guarded(url, known_hash, fname, path):
        if (file := Path(path, fname)).exists():
            assert pooch.file_hash(file) == known_hash, f"{file} is damaged"
        elif os.environ.get(OPT_IN) != "1":
            pytest.skip(f"{fname} is not in the cache: set CELLFERRY_DATA to one that has it, or {OPT_IN}=1")
        try:
            return retrieve(url, known_hash, fname, path)
        except requests.ConnectionError, requests.Timeout:
            pytest.skip(f"{fname} is not in the cache, and there is no network")

    with mock.patch.object(pooch, "retrieve", guarded):
        yield
