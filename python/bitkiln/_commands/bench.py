import argparse
import importlib.util
from pathlib import Path

import bitkiln
from bitkiln._commands import add_json_flag, positive_integer, print_report


def _shape(text: str) -> tuple[int, int]:
    sides = text.lower().split("x")
    if len(sides) != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not KxN, such as 4096x14336")
    return positive_integer(sides[0]), positive_integer(sides[1])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda, if there is one")
    parser.add_argument(
        "--rows", nargs="+", type=positive_integer, metavar="M", help="numbers of rows to time"
    )
    parser.add_argument(
        "--shapes", nargs="+", type=_shape, metavar="KxN", help="inputs and outputs of each layer"
    )
    parser.add_argument(
        "--formats",
        nargs="*",
        metavar="NAME",
        help="time these weight formats (or all of them) instead of the peers",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the results")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    import torch

    # Found out now, not after minutes of timing.
    if arguments.plot and not arguments.plot.parent.is_dir():
        raise bitkiln.Error(f"cannot write {arguments.plot}: there is no such directory")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise bitkiln.Error("--plot needs matplotlib: pip install 'bitkiln[bench]'")
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    benchmark = importlib.import_module(f"bitkiln._bench.{'gpu' if device == 'cuda' else 'cpu'}")
    print_report(arguments, *benchmark.run(arguments))
