"""The flags of `kvconn doctor`."""

import argparse

OPTIONS = {
    "backend": "auto, shm, nccl, tcp or store",
    "host": "the address at which other hosts reach this one",
    "ports": "the ports that a prefiller may listen on, such as 9000-9015",
    "secret_file": "the file with the secret that peers share",
    "store": "a store's URL, in which an entry is written, read and deleted",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kv-transfer-config", metavar="JSON", help="as the engines get it")
    for name, text in OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", help=text)
    parser.add_argument(
        "--device", type=str.lower, choices=("cpu", "cuda"), help="default: a GPU if there is one"
    )
    side = parser.add_mutually_exclusive_group()
    side.add_argument("--listen", action="store_true", help="be the prefiller for a --peer")
    side.add_argument("--peer", metavar="ADDRESS:PORT", help="load from a --listen on another host")
    parser.add_argument("--json", action="store_true", help="print only an object")


def run(args: argparse.Namespace) -> int:
    from kvconn.cli.doctor import checks

    return checks.run(args, {name: getattr(args, name) for name in OPTIONS})
