"""PEFT trains `modules_to_save` as deep copies, and would find no parameter in a packed one."""

import sys
from types import FrameType


def is_copied_for_training() -> bool:
    """Whether the deep copy in progress is such a one. PEFT gives no other sign than its frame."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "")
        if package.partition(".")[0] not in ("copy", "bitkiln"):
            return (package, frame.f_code.co_name) == ("peft.utils.other", "update")
        frame = frame.f_back
    return False
