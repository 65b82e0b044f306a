"""The examples in the README and in docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def examples(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())
