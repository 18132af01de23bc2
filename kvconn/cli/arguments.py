"""The kinds of command-line argument that several commands take.

Every command's parser is built before any command runs, so importing this module must not import
torch.
"""

import argparse
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

MAX_PORT = 65535


def typed(read: Callable[[str], T]) -> Callable[[str], T]:
    """Turn `read` into an argparse `type` that shows the user why a value was refused.

    argparse replaces the message of a ValueError with a generic one, but prints that of an
    ArgumentTypeError.
    """

    def convert(text: str) -> T:
        try:
            return read(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def count(most: int = 1 << 20) -> Callable[[str], int]:
    """Return an argparse `type` for a whole number from 1 to `most`."""

    def read(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise ValueError(f"use a whole number from 1 to {most}")
        return int(text)

    return typed(read)


def read_port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= MAX_PORT):
        raise ValueError(f"use 0 to {MAX_PORT}")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=str.lower, choices=("cpu", "cuda"), help="default: a GPU if there is one"
    )


def pick_device(choice: str | None) -> str:
    """Resolve the value of --device to "cpu" or "cuda". A GPU without CuPy is an ImportError."""
    if choice == "cpu":
        return "cpu"

    import torch

    from kvconn.copy.kernel import import_cupy

    if torch.cuda.is_available():
        import_cupy()
        return "cuda"
    if choice is None:
        return "cpu"
    raise ValueError("torch finds no CUDA GPU; use --device cpu")
