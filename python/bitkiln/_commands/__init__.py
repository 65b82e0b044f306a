"""The `bitkiln` program.

Each command is a module here with `add_arguments(parser)` and `run(arguments)`, which returns the
exit status or None. Only the chosen command's module is imported.
"""

import argparse
import importlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import bitkiln

_COMMANDS = {
    "generate": "generate text with a model",
    "inspect": "list a model's quantized layers, with their formats, sizes and kernels",
    "quantize": "round a dense model, with or without calibration, into a GPTQ checkpoint",
    "evaluate": "measure a model's perplexity, and how far it is from a reference",
    "dequantize": "turn a checkpoint of any format into a dense one",
    "warm": "compile a model's GPU kernels into the cache, with or without a GPU",
    "cache": "list, verify, prune or clear the cache",
    "doctor": "check this machine, and run a layer on each device",
    "bench": "time layers against the limits of this machine and against other libraries",
    "exec": "run a Python script or module, with Transformers and GPTQModel on bitkiln's layers",
}


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_report(arguments: argparse.Namespace, report: Any, text: str) -> None:
    print(json.dumps(report, indent=2) if arguments.json else text)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="bitkiln", description=bitkiln.__doc__)
    parser.add_argument("--version", action="version", version=f"bitkiln {bitkiln.__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    try:
        for name, summary in _COMMANDS.items():
            subparser = subparsers.add_parser(name, help=summary, description=summary)
            if words[:1] == [name]:
                command = importlib.import_module(f"{__name__}.{name}")
                command.add_arguments(subparser)
                subparser.set_defaults(run=command.run)
        arguments = parser.parse_args(words)
        status: int | None = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone; without this, Python complains again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("BITKILN_LOG", "").strip().lower() in ("1", "true", "yes", "on", "y"):
            raise
        expected = isinstance(error, (bitkiln.Error, OSError))
        kind = "" if expected else f"{type(error).__name__}: "
        print(f"bitkiln: {kind}{error}", file=sys.stderr)
        return 1
    return status or 0
