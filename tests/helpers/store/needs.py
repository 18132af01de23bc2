"""Skipping a test whose store is not installed, except in a run that has installed every store."""

import importlib.metadata
import importlib.util
import os

import pytest

from kvconn.store.backends import MIN_CRYPTOGRAPHY_VERSION

# `scripts/test` sets this once it has installed the servers, so that CI never skips their tests.
VARIABLE = "KVCONN_TESTS_NEED_SERVERS"


def skip_for_lack_of(what):
    """Skip the test, or the module that is being imported."""
    if os.environ.get(VARIABLE):
        pytest.fail(f"needs {what}, and {VARIABLE} forbids a skip", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


def need_redis_library():
    if not importlib.util.find_spec("redis"):
        skip_for_lack_of("kvconn's extra [redis]")


def need_cryptography():
    """Skip a test that seals a store, unless the library is there and is new enough."""
    if importlib.util.find_spec("cryptography"):
        major_version = int(importlib.metadata.version("cryptography").partition(".")[0])
        if major_version >= MIN_CRYPTOGRAPHY_VERSION:
            return
    skip_for_lack_of("kvconn's extra [encrypt]")
