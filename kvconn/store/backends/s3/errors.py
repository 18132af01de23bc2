"""Explaining what went wrong with S3 and how to fix it, without quoting a credential.

An error is recognised by its class, or by the code or the status in the server's reply. The text of
a reply is never repeated, since it may hold the request's key id, token and signature.
"""

import re
import socket
import ssl
from collections.abc import Iterator
from http import HTTPStatus
from http.client import BadStatusLine

import urllib3.exceptions
from botocore import exceptions
from botocore.exceptions import ClientError
from botocore.parsers import ResponseParserError

from kvconn.config.urls import Location
from kvconn.errors import Cause, Failure, StoreError, cause_of
from kvconn.store.backends.base import timeout_message

NOT_S3 = Failure("it does not answer as an S3 server does; check the endpoint and its port")
THROTTLED = Failure(
    "it throttles requests; put a nearer tier in front of it, or raise its limit on requests",
    Cause.STORE_SLOW,
)
_FULL = Failure("it is full; raise the bucket's quota, or give it a lifecycle rule", Cause.NO_ROOM)
_BAD_ENDPOINT = Failure(
    "its endpoint is not valid; begin it with http:// or https://, and give an address or a host "
    "name that has no underscore"
)
_EXPIRED = Failure("the credentials have expired or are not valid; renew them")

_BY_CODE = {
    "NoSuchBucket": Failure("it has no such bucket; create it, or check the name and the endpoint"),
    "InvalidBucketName": Failure("it allows no bucket of that name; check the URL"),
    "InvalidAccessKeyId": Failure(
        "it does not know the access key; check AWS_ACCESS_KEY_ID or the profile, and the endpoint"
    ),
    "SignatureDoesNotMatch": Failure(
        "it refuses the signature; check AWS_SECRET_ACCESS_KEY or the profile"
    ),
    "RequestTimeTooSkewed": Failure(
        "this host's clock is too far from the server's; set it, as with NTP"
    ),
    "EntityTooLarge": Failure("an entry is over its limit on an object's size; raise that limit"),
    **dict.fromkeys(("ExpiredToken", "InvalidToken", "TokenRefreshRequired"), _EXPIRED),
    **dict.fromkeys(
        ("QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded"), _FULL
    ),
}
_WRONG_REGION_CODES = frozenset(
    {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect"}
)
# A request for the first bytes of an empty object gets InvalidRange. No entry is empty.
_ABSENT_CODES = frozenset({"NoSuchKey", "InvalidRange"})
_THROTTLING_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)

# The rights that each request needs.
_RIGHTS = {
    "GetObject": (
        "s3:GetObject, and s3:ListBucket, without which it refuses to say that an entry is absent"
    ),
    "PutObject": "s3:PutObject",
    "DeleteObject": "s3:DeleteObject",
    "ListObjectsV2": "s3:ListBucket",
}

# The first match counts.
_BY_CLASS: dict[type[Exception], Failure] = {
    exceptions.NoCredentialsError: Failure(
        "there are no credentials for it; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
        "or name a profile, or give this host a role"
    ),
    exceptions.PartialCredentialsError: Failure(
        "half of the credentials is missing; give both an access key and its secret"
    ),
    exceptions.ProfileNotFound: Failure(
        "the AWS profile does not exist; check profile in the URL, AWS_PROFILE and ~/.aws/config"
    ),
    exceptions.ConfigParseError: Failure("~/.aws/config or ~/.aws/credentials cannot be parsed"),
    exceptions.CredentialRetrievalError: Failure(
        "the source of the credentials failed; try it with `aws sts get-caller-identity`"
    ),
    exceptions.SSOError: _EXPIRED,
    exceptions.TokenRetrievalError: _EXPIRED,
    exceptions.ProxyConnectionError: Failure(
        "the proxy cannot be reached; check HTTPS_PROXY, HTTP_PROXY and NO_PROXY", Cause.CONNECTION
    ),
    ResponseParserError: NOT_S3,
}

_TIMEOUTS = (exceptions.ConnectTimeoutError, exceptions.ReadTimeoutError)
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,  # botocore lets some of these through while it reads a body.
)
_PLAIN_WORD = re.compile(r"[\w.-]{1,64}", re.ASCII)


def is_absent(error: ClientError) -> bool:
    return _code(error) in _ABSENT_CODES


def is_throttled(error: Exception) -> bool:
    return isinstance(error, ClientError) and _status(error) in _THROTTLING_STATUSES


def may_pass(error: Exception) -> bool:
    """Say whether the same request may succeed a moment later."""
    if isinstance(error, ClientError):
        server_failed = _status(error) >= HTTPStatus.INTERNAL_SERVER_ERROR
        return server_failed or is_throttled(error) or _code(error) == "RequestTimeout"
    was_given_up = any(isinstance(cause, StoreError) for cause in _causes(error))
    return isinstance(error, _NETWORK_ERRORS) and not was_given_up


def explain(error: Exception, location: Location, timeout: float) -> Failure:
    """Return the message and the cause of the StoreError that stands for a request's error."""
    for cause in _causes(error):
        if isinstance(cause, StoreError) or cause_of(cause) == Cause.LOCAL_LIMIT:
            return Failure.of(cause)
    if isinstance(error, ClientError):
        return _explain_reply(error)
    for error_class, failure in _BY_CLASS.items():
        if isinstance(error, error_class):
            return failure
    if str(error).startswith("Invalid endpoint"):  # botocore has no class for this.
        return _BAD_ENDPOINT
    if isinstance(error, _TIMEOUTS):
        return Failure(timeout_message(timeout), Cause.TIMEOUT)
    if isinstance(error, _NETWORK_ERRORS):
        return _explain_network_error(error)
    return Failure(
        f"its client failed with {type(error).__name__}; check the AWS_ variables and "
        f"~/.aws/config, as with `aws s3 ls s3://{location.bucket}`"
    )


def _explain_reply(error: ClientError) -> Failure:
    code = _code(error)
    status = _status(error)
    if error.operation_name not in _RIGHTS:  # A request for credentials has failed.
        return Failure(f"the request for credentials was refused with {code}; check the role")
    if code in _BY_CODE:
        return _BY_CODE[code]
    if code in _WRONG_REGION_CODES:
        region = _named_region(error) or "REGION"
        return Failure(f"the bucket is in another region; put region={region} in the URL's query")
    if is_throttled(error):
        return THROTTLED
    if status == HTTPStatus.FORBIDDEN:
        return Failure(f"it denies access; allow {_RIGHTS[error.operation_name]}")
    if status == HTTPStatus.INSUFFICIENT_STORAGE:
        return _FULL
    has_no_code = code in ("", str(status))  # botocore gives the status if the reply is not XML.
    if has_no_code and status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return NOT_S3
    reason = status if has_no_code else f"{status} {code}"
    return Failure(f"it answered {reason}; see the server's log")


def _explain_network_error(error: Exception) -> Failure:
    for cause in _causes(error):
        if isinstance(cause, ConnectionRefusedError):
            return Failure("it refuses connections; check the endpoint", Cause.CONNECTION)
        if isinstance(cause, socket.gaierror):
            return Failure("its host name does not resolve; check the endpoint and the region")
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = cause.verify_message.rstrip(".")
            return Failure(
                f"its certificate is not trusted ({reason}); check the endpoint and AWS_CA_BUNDLE"
            )
        if isinstance(cause, ssl.SSLError) and cause.reason == "WRONG_VERSION_NUMBER":
            return Failure("it does not speak TLS; begin the endpoint with http://")
        if type(cause) is BadStatusLine:  # Its subclass stands for a server that hung up.
            return NOT_S3
    return Failure("the connection failed; check the endpoint and the network", Cause.CONNECTION)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those behind it, since each library wraps those of the one below."""
    while error is not None:
        yield error
        error = error.__context__


def _code(error: ClientError) -> str:
    return _plain_word(error.response.get("Error", {}).get("Code"))


def _status(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _named_region(error: ClientError) -> str:
    headers = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    in_body = error.response.get("Error", {}).get("Region")
    return _plain_word(headers.get("x-amz-bucket-region") or in_body)


def _plain_word(text: str | None) -> str:
    """Return a word of a reply if it is safe to put in a log, and otherwise nothing."""
    return text if text and _PLAIN_WORD.fullmatch(text) else ""
