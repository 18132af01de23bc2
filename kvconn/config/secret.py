"""Finding the secret that signs messages and tickets and seals entries, and the proxy's key.

Engines of one user on one machine need no set-up, because they share a file that the first of them
makes. Code that has Options should use `Options.secret`, which reads the secret only once.
"""

import codecs
import contextlib
import os
import secrets
import tempfile
from pathlib import Path

MIN_BYTES = 16
MAX_BYTES = 4096
VARIABLE = "KVCONN_SECRET"
ADMIN_KEY_VARIABLE = "KVCONN_ADMIN_KEY"

NO_SECRET = (
    "a hand-off needs a secret, and the default one cannot be made; "
    f"set {VARIABLE} or the option secret_file"
)


class NoDefaultSecret(ValueError):
    """The user has given no secret, and the default file can be neither read nor made."""


def load_secret(path: Path | None) -> bytes:
    """Read the secret from `path`, or else from the environment, or else from the default file."""
    if path is None and VARIABLE in os.environ:
        return _checked(os.fsencode(os.environ[VARIABLE]), f"the secret in {VARIABLE}")
    error_class = NoDefaultSecret if path is None else ValueError
    try:
        if path is None:
            path = default_path()
            _create_if_missing(path)
        raw = _read(path)
    except RuntimeError:  # The user has no home folder.
        raise NoDefaultSecret(NO_SECRET) from None
    except OSError as error:
        raise error_class(
            f"cannot read the secret {path}: {error.strerror}. "
            "Set the option secret_file to a file that both engines can read."
        ) from None
    return _checked(raw, f"the secret {path}")


def uses_default_secret(path: Path | None) -> bool:
    """Return whether `load_secret` reads the default file, which no other host has."""
    return path is None and VARIABLE not in os.environ


def load_admin_key(path: Path | None) -> bytes | None:
    """Read the key of the proxy's control routes from `path`, or else from the environment."""
    if path is not None:
        name = f"the admin key {path}"
        try:
            raw = _read(path)
        except OSError as error:
            raise ValueError(f"cannot read {name}: {error.strerror}") from None
    elif ADMIN_KEY_VARIABLE in os.environ:
        name = f"the admin key in {ADMIN_KEY_VARIABLE}"
        raw = os.fsencode(os.environ[ADMIN_KEY_VARIABLE])
    else:
        return None
    key = _checked(raw, name)
    if not (key.isascii() and key.decode().isprintable()):
        raise ValueError(f"{name} must be one line of ASCII, since clients send it in a header")
    return key


def default_path() -> Path:
    config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config_home) / "kvconn/secret"


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _checked(raw: bytes, name: str) -> bytes:
    secret = _normalised(raw)
    if len(secret) < MIN_BYTES or len(raw) > MAX_BYTES:
        raise ValueError(
            f"{name} must hold {MIN_BYTES} to {MAX_BYTES} bytes. "
            "Make one with: openssl rand -hex 32"
        )
    return secret


def _normalised(raw: bytes) -> bytes:
    """Undo what an editor may do to a file: UTF-16, a byte-order mark and white space."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with contextlib.suppress(UnicodeError):
            raw = raw.decode("utf-16").encode()
    return raw.removeprefix(codecs.BOM_UTF8).strip()


def _create_if_missing(path: Path) -> None:
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Engines may start together. A hard link appears whole and never replaces a file, so the
    # first engine's secret wins and no engine reads half of one.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temp_file:
        print(secrets.token_hex(32), file=temp_file, flush=True)
        os.fsync(temp_file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(temp_file.name, path)
