"""An environment in which no AWS client can reach Amazon, or use the developer's own account."""

import os
import socket
from contextlib import contextmanager
from unittest import mock

HOST = "127.0.0.1"
ACCESS_KEY = "KVCONNTESTS"
SECRET_KEY = "s3/secret+of/the/tests"


@contextmanager
def away_from_aws():
    """Replace every AWS_ variable, for this process and for those that it starts.

    The usual chain of credentials ends at a container's agent and at the cloud's metadata address,
    so both are turned off. A URL without an endpoint leads to a port that refuses connections.
    """
    with socket.socket() as unused, mock.patch.dict(os.environ):
        unused.bind((HOST, 0))
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            AWS_EC2_METADATA_DISABLED="true",
            AWS_ENDPOINT_URL=f"http://{HOST}:{unused.getsockname()[1]}",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            BOTO_CONFIG=os.devnull,
            AWS_ACCESS_KEY_ID=ACCESS_KEY,
            AWS_SECRET_ACCESS_KEY=SECRET_KEY,
        )
        direct_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if direct_hosts != "*":
            os.environ["no_proxy"] = ",".join(filter(None, [direct_hosts, HOST]))
        yield
