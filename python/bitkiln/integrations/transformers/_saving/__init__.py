"""save_pretrained for models with packed layers. docs/saving.md says what it promises.

While a model loads, a Recorder notes a fingerprint of each quantized weight and the stored tensors
that it came from. Saving looks only at the model's present state. Where a weight still has its
fingerprint, those tensors are copied; any other weight is written anew.
"""

from bitkiln.integrations.transformers._saving._detaching import detach_from_files
from bitkiln.integrations.transformers._saving._entry import (
    attach,
    forget_quantization,
    save_pretrained,
)
from bitkiln.integrations.transformers._saving._recorder import Recorder

__all__ = ["Recorder", "attach", "detach_from_files", "forget_quantization", "save_pretrained"]
