"""A whole network as one program forward, and one backward. docs/networks.md is the guided tour.

`graph` holds the nodes, and `kinds` what they can be. `simplifying`, `blocks` and `gradients` make
new graphs from old. `fusion` groups nodes into `steps`, `placement` and `memory` say where each one
lies, `regions` and `bands` keep steps together in cache, and `recording` turns them into kernel
calls. A `plan` does all that in turn, and `launch` runs it.
"""

import importlib
import pkgutil

from convpool.network import kinds

for _file in pkgutil.iter_modules(kinds.__path__):
    importlib.import_module(f"{kinds.__name__}.{_file.name}")
