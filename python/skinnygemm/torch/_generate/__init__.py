"""Our own decoding loop behind transformers' ``generate``. Importing this installs it.

_switch      which loop a call takes
_request     the call, checked            _reader      the model, checked, as a `_decoder`
_loop        choosing tokens              _rehearsal   that decoder against the installed transformers
_sequences   prefill and decode steps     _workspace   the `_cache` and `_graphs` that calls share
"""

from skinnygemm.torch._generate._switch import is_on, path_of, turn

__all__ = ["is_on", "path_of", "turn"]
