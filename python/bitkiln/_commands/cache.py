import argparse
import time
from typing import Any

from tqdm import tqdm

from bitkiln._commands import add_json_flag, print_report
from bitkiln.jit._bridge import ask

_ACTIONS = {
    "list": "show the entries, most recently used first",
    "verify": "check every entry against its checksum",
    "prune": "remove leftovers, damaged entries, and the least recently used over the size cap",
    "clear": "remove every entry",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary)
        add_json_flag(action)
        if name == "prune":
            action.add_argument(
                "--max-size", default="", metavar="SIZE", help="such as 500M; by default, the cap"
            )


def run(arguments: argparse.Namespace) -> int:
    request = {"action": arguments.action, "max_size": getattr(arguments, "max_size", "")}
    report = ask("cache", request)
    entries = report["entries"]
    lines = [_row(entry) for entry in entries] if arguments.action == "list" else []
    if "damaged" in report:
        lines += [f"damaged: {entry['name']} in {entry['path']}" for entry in report["damaged"]]
        remedy = "; `bitkiln cache prune` removes them" if report["damaged"] else ""
        lines.append(f"{len(report['damaged'])} damaged{remedy}")
    if "removed" in report:
        lines.append(f"removed {_summary(report['removed'])}")
    lines.append(f"{report['root']} holds {_summary(entries)} of {_size(report['max_bytes'])}")
    print_report(arguments, report, "\n".join(lines))
    return 1 if report.get("damaged") else 0


def _size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B", 1024))


def _summary(entries: list[dict[str, Any]]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries)} {noun}, {_size(sum(entry['bytes'] for entry in entries))}"


def _row(entry: dict[str, Any]) -> str:
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_used"]))
    return f"{used}  {_size(entry['bytes']):>8}  {entry['kind']:<11}  {entry['name']}"
