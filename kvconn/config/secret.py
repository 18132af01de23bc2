"""The secret that peers share."""

import codecs
import contextlib
import os
import secrets
import tempfile
from pathlib import Path

MIN_BYTES, MAX_BYTES = 16, 4096
VARIABLE = "KVCONN_SECRET"


def load_secret(path: Path | None) -> bytes:
    """From `path`, else the environment, else the user's own file, made on first use."""
    if path is None and VARIABLE in os.environ:
        return _checked(os.fsencode(os.environ[VARIABLE]), f"in {VARIABLE}")
    try:
        if path is None:
            path = default_path()
            _create(path)
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"cannot read the secret {path}: {error.strerror}. "
            "Set the option secret_file to a file that both engines can read."
        ) from None
    return _checked(raw, str(path))


def default_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kvconn/secret"


def _checked(raw: bytes, where: str) -> bytes:
    secret = _without_editor_marks(raw)
    if len(secret) < MIN_BYTES or len(raw) > MAX_BYTES:
        raise ValueError(
            f"the secret {where} must hold {MIN_BYTES} to {MAX_BYTES} bytes. "
            "Make one with: openssl rand -hex 32"
        )
    return secret


def _without_editor_marks(raw: bytes) -> bytes:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with contextlib.suppress(UnicodeError):
            raw = raw.decode("utf-16").encode()
    return raw.removeprefix(codecs.BOM_UTF8).strip()


def _create(path: Path) -> None:
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Linking a finished file lets engines that start together agree on one secret.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
