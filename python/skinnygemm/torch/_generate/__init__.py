"""Our own decoding loop behind transformers' ``generate``. Importing this installs it.

docs/architecture.md says how a call goes through these files.
"""

from skinnygemm.torch._generate._switch import is_on, path_of, turn

__all__ = ["is_on", "path_of", "turn"]
