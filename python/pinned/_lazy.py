"""Imports names at their first use.

They need the native module, which a free-threaded Python cannot load. The rest of the package works there.
"""

import importlib
import sys
from typing import Any

is_free_threaded = "t" in sys.abiflags


def export(namespace: dict[str, Any], **names_by_module: tuple[str, ...]) -> None:
    """Gives the module of `namespace` these names from other modules of the package."""
    modules = {name: module for module, names in names_by_module.items() for name in names}

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(f"{__package__}.{modules[name]}"), name)
        return namespace[name]

    namespace["__getattr__"] = find
    if is_free_threaded:
        # `import *` and `help` fetch every name that is listed.
        namespace["__all__"] = [name for name in namespace["__all__"] if name not in modules]
    else:
        namespace["__dir__"] = lambda: sorted({*namespace, *modules})
