"""The flags of `kvconn doctor`.

Every `kvconn` command imports this module to build its parser. The checks need torch, so they are
imported only when the doctor runs.
"""

import argparse
from pathlib import Path

from kvconn.cli.arguments import add_device
from kvconn.cli.doctor.settings import read_settings
from kvconn.config.lists import split_urls

# The options that also have a flag, with its help.
OPTION_FLAGS = {
    "backend": "auto, shm, nixl, nccl, tcp or store",
    "host": "the address at which other hosts reach this one",
    "ports": "the ports that a prefiller may listen on, such as 9000-9015",
    "secret_file": "the file with the secret that peers share",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kv-transfer-config", metavar="JSON", help="as the engines get it")
    for name, text in OPTION_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", help=text)
    parser.add_argument(
        "--store",
        action="append",
        metavar="URL",
        help="repeatable; a store's tier, in which an entry is written, read and deleted",
    )
    parser.add_argument("--encrypt", action="store_const", const=True, help="also try TLS")
    add_device(parser)
    side = parser.add_mutually_exclusive_group()
    side.add_argument("--listen", action="store_true", help="be the prefiller for a --peer")
    side.add_argument("--peer", metavar="ADDRESS:PORT", help="load from a --listen on another host")
    parser.add_argument("--json", action="store_true", help="print only an object")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write a file for a bug report")


def run(args: argparse.Namespace) -> int:
    """Run the checks, and return 1 if any of them fails."""
    flags = {name: getattr(args, name) for name in (*OPTION_FLAGS, "encrypt")}
    if args.store:
        flags["store"] = [url for text in args.store for url in split_urls(text)]
    settings = read_settings(args.kv_transfer_config, flags, args.device)

    from kvconn.cli.doctor import checks

    return checks.run(
        settings, as_json=args.json, listen=args.listen, peer=args.peer, report_file=args.report
    )
