"""Types of argument that several commands take."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from kvconn.copy.kernel import import_cupy


def typed(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse hides the message of a ValueError."""

    def convert(text: str) -> Any:
        try:
            return read(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def count(most: int = 1 << 20) -> Callable[[str], Any]:
    def read(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise ValueError(f"use a whole number from 1 to {most}")
        return int(text)

    return typed(read)


def read_port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 65536):
        raise ValueError("use 0 to 65535")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=str.lower, choices=("cpu", "cuda"), help="default: a GPU if there is one"
    )


def pick_device(choice: str | None) -> str:
    if choice == "cpu" or (choice is None and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA GPU; use --device cpu")
    import_cupy()
    return "cuda"
