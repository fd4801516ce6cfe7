"""Checks that today's Python package takes every call that a release's took: python_names.py RELEASES_PATH TODAYS_PATH

Today's package is checked twice, the second time as a free-threaded Python sees it.
"""

import importlib
import inspect
import json
import subprocess
import sys
import unittest.mock
from typing import Any

MODULES = "pinned", "pinned.cupy", "pinned.torch"


def describe(value: Any) -> dict[str, Any]:
    """A function's or a class's parameters, each with its kind and default, and a class's attributes and bases."""
    try:
        parameters = list(inspect.signature(value).parameters.values())
    except ValueError:
        parameters = []
    attributes = [*dir(value), *(kind.__name__ for kind in value.__mro__)] if inspect.isclass(value) else []
    return {
        "parameters": [
            (it.name, it.kind.name, None if it.default is it.empty else repr(it.default)) for it in parameters
        ],
        "attributes": [name for name in attributes if not name.startswith("_")],
    }


def print_names(path: str, abiflags: str) -> None:
    sys.path.insert(0, path)
    sys.modules.update(cupy=unittest.mock.MagicMock(), torch=unittest.mock.MagicMock())
    with unittest.mock.patch.object(sys, "abiflags", abiflags):
        modules = [importlib.import_module(name) for name in MODULES]
    names = {f"{it.__name__}.{name}": describe(getattr(it, name)) for it in modules for name in it.__all__}
    print(json.dumps(names))


def read_names(path: str, abiflags: str) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([sys.executable, "-B", __file__, "--print", path, abiflags])))


def is_kept(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Parameters with a default may be added after the old positional ones."""
    positional = [it for it in old["parameters"] if it[1] != "KEYWORD_ONLY"]
    return (
        new["parameters"][: len(positional)] == positional
        and all(it in new["parameters"] for it in old["parameters"])
        and all(it in old["parameters"] or it[2] is not None for it in new["parameters"])
        and {*old["attributes"]} <= {*new["attributes"]}
    )


def main(releases_path: str, todays_path: str) -> None:
    old = read_names(releases_path, sys.abiflags)
    for abiflags in sys.abiflags, "t":
        new = read_names(todays_path, abiflags)
        for name, description in old.items():
            if name not in new or not is_kept(description, new[name]):
                sys.exit(f"{name} was {description}, and with the ABI flags {abiflags!r} it is {new.get(name)}")
    print(f"{len(old)} names are kept")


if __name__ == "__main__":
    if sys.argv[1] == "--print":
        print_names(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
