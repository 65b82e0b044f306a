import importlib
import importlib.util

from bitkiln._errors import Error
from bitkiln.integrations.gptqmodel._builds import take_over_builds
from bitkiln.integrations.gptqmodel._catalog import CATALOG


def enable() -> None:
    """From now on, GPTQModel uses bitkiln's layers, operators and builder."""
    if importlib.util.find_spec("gptqmodel") is None:
        raise Error("cannot enable 'gptqmodel': GPTQModel is not installed")
    selection = importlib.import_module(f"{__package__}._selection")
    for listed in CATALOG.values():
        if listed.can_stand_in() and listed.is_supported():
            listed.extension().namespace_object()
    take_over_builds()
    selection.choose_our_layers_first()
