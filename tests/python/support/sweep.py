"""Loads every class of Transformers that can be shrunk as GPTQ, as block FP8 and rounded.

Each must give its dense twin's logits, or be refused as it loads. Results are kept in a file, and a
later run repeats only what did not pass.
"""

import argparse
import collections
import contextlib
import gc
import json
import os
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")

import transformers
from transformers.models.auto import modeling_auto

import bitkiln
import families
import shrinking

_TASKS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_TEXT_TO_TEXT")
_LEAST_SHARE_THAT_RUNS = 0.98
_SECONDS_FOR_A_CLASS = 120  # of processor time


def class_names():
    tables = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _TASKS)
    return sorted({name for table in tables for name in table.values() if isinstance(name, str)})


def describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {message} ({Path(place.filename).name}:{place.lineno})"


def outcomes_of(name, ways, directory):
    try:
        model = shrinking.tiny_model(name)
        model.save_pretrained(directory / "dense")
        _, report = type(model).from_pretrained(directory / "dense", output_loading_info=True)
        assert not any(report.values()), "Transformers does not load what it has saved"
    except Exception as error:
        return dict.fromkeys(ways, ("not shrunk", describe(error)))
    outcomes = {}
    for way in ways:
        try:
            families.check(model, directory / "dense", way)
            outcomes[way] = "runs", ""
        except bitkiln.Error as error:
            outcomes[way] = "refused", describe(error)
        except Exception as error:
            outcomes[way] = "failed", describe(error)
    return outcomes


def in_a_child(name, ways):
    """A fork has the imports already, and takes any crash or leak with it."""
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "outcomes.json")
        if (child := os.fork()) == 0:
            try:
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                signal.setitimer(signal.ITIMER_PROF, _SECONDS_FOR_A_CLASS)
                answer.write_text(json.dumps(outcomes_of(name, ways, Path(scratch))))
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        if answer.exists():
            return json.loads(answer.read_text())
        return dict.fromkeys(ways, ("failed", f"the process ended with status {status}"))


def warm_up():
    """Runs one class here, so that no child pays for what is imported on first use."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(None):
        outcomes_of("Qwen3MoeForCausalLM", families.WAYS, Path(scratch))
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", help="run these afresh. Default: all")
    parser.add_argument("--results", type=Path, default=Path("build/sweep.json"))
    parser.add_argument("--shrink-again", action="store_true", help="retry what was not shrunk")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    settled = {"runs"} if arguments.shrink_again else {"runs", "not shrunk"}
    names = arguments.classes or class_names()
    warm_up()
    for name in names:
        known = {} if arguments.classes else results.get(name, {})
        if ways := [way for way in families.WAYS if known.get(way, [""])[0] not in settled]:
            results[name] = known | in_a_child(name, ways)
            arguments.results.write_text(json.dumps(results, indent=1))
            for way in ways:
                print(name, way, *results[name][way], flush=True)
    counts = collections.Counter(kind for name in names for kind, _ in results[name].values())
    tried = counts.total() - counts["not shrunk"]
    print(f"{len(names)} classes in {len(families.WAYS)} ways: {dict(counts)}")
    return bool(counts["failed"]) or counts["runs"] < _LEAST_SHARE_THAT_RUNS * tried


if __name__ == "__main__":
    sys.exit(main())
