"""The flags that say how a dense model is rounded."""

import argparse
from pathlib import Path
from typing import Any

from bitkiln._errors import Error, FormatError

_MOST_TEXT_BYTES = 256 << 20


def add_arguments(parser: argparse.ArgumentParser, calibrates: bool = False) -> Any:
    """Returns their group."""
    group = parser.add_argument_group("rounding a dense model")
    group.add_argument("--bits", type=int, help="2 to 8. Default: 4")
    group.add_argument("--group-size", type=int, help="default: 128; -1 for whole rows")
    group.add_argument("--asymmetric", action="store_true", help="give each group a zero point")
    group.add_argument(
        "--skip", action="append", metavar="REGEX", help="leave such layers dense; repeatable"
    )
    group.add_argument(
        "--override",
        action="append",
        nargs=2,
        metavar=("REGEX", "SETTINGS"),
        help="give such layers other settings, as in: down_proj bits=8,group_size=32; repeatable",
    )
    if calibrates:
        group.add_argument(
            "--calibration", type=Path, metavar="FILE", help="text on which to run GPTQ"
        )
    return group


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of from_pretrained's `quantize` that were given."""
    overrides: dict[str, dict[str, int]] = {}
    for pattern, changes in arguments.override or ():
        overrides.setdefault(pattern, {}).update(map(_setting, changes.split(",")))
    calibration = getattr(arguments, "calibration", None)
    given = {
        "bits": arguments.bits,
        "group_size": arguments.group_size,
        "symmetric": False if arguments.asymmetric else None,
        "skip": arguments.skip,
        "overrides": overrides or None,
        "calibration": calibration and [read_text(calibration)],
    }
    return {key: value for key, value in given.items() if value is not None}


def _setting(words: str) -> tuple[str, int]:
    key, _, value = (word.strip().lower() for word in words.partition("="))
    if key == "symmetric" and value in ("true", "false"):
        return key, value == "true"
    if key in ("bits", "group_size") and value.removeprefix("-").isdecimal():
        return key, int(value)
    raise Error(f"--override has {words!r}; expected bits=N, group_size=N or symmetric=true|false")


def read_text(file: Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark, and with any system's line endings."""
    with file.open("rb") as stream:
        data = stream.read(_MOST_TEXT_BYTES + 1)
    if len(data) > _MOST_TEXT_BYTES:
        raise Error(f"{file} is larger than the limit of {_MOST_TEXT_BYTES >> 20} MiB")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(f"{file} is not text in UTF-8: see its byte {error.start}") from None
    if "\0" in text:
        raise FormatError(f"{file} is not text in UTF-8: it has NUL characters")
    if not text.strip():
        raise FormatError(f"{file} has no text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
