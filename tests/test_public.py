"""The names, signatures, flags and variables that every later release must keep.

`python tests/test_public.py > tests/stored/public.txt` stores them anew. Only additions are right.
"""

import argparse
import importlib
import inspect
import platform
import sys

import pytest

from jobs import TESTS

MODULES = ["", ".mxnet", ".torch", ".torch.parallel", ".keras", ".keras.callbacks", ".tensorflow"]
MODULES += [".torch.elastic", ".transformers", ".accelerate", ".lightning"]

# These serve the package's own layers, and the manual shows none of them.
INTERNAL = ("bpscompress.Group(", "bpscompress.Group.full_name", "bpscompress.Job.crash")
INTERNAL += ("bpscompress.Job.is_apart",)


def signature(function):
    whole = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return whole.replace(parameters=bare, return_annotation=whole.empty)


def described(name, value):
    if inspect.isfunction(value):
        yield f"{name}{signature(value)}"
    elif inspect.isclass(value):
        own = vars(value).get("__init__")
        yield f"{name}{signature(own) if inspect.isfunction(own) else ''}"
        is_strategy = value.__name__.endswith("Strategy")  # its hooks are Lightning's to keep
        for key, member in vars(value).items():
            if not key.startswith("_") and not (is_strategy and hasattr(value.__base__, key)):
                yield from described(f"{name}.{key}", member)
    else:
        yield name


def flags(command, parser):
    yield " ".join([command, *(flag for each in parser._actions for flag in each.option_strings)])
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags(f"{command} {name}", inner)


def public():
    from bpscompress.cli.main import _parser
    from bpscompress.settings import JOB_VARIABLES

    for suffix in MODULES:
        module = importlib.import_module(f"bpscompress{suffix}")
        for name in module.__all__:
            lines = described(f"{module.__name__}.{name}", getattr(module, name))
            yield from (line for line in lines if not line.startswith(INTERNAL))
    yield from flags("bpscompress", _parser())
    yield from sorted(JOB_VARIABLES)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="not every framework has a wheel here")
def test_the_public_surface_is_the_stored_one(jobs):
    done = jobs.call([sys.executable, __file__])
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == (TESTS / "stored/public.txt").read_text().splitlines()


def test_the_core_imports_no_framework(jobs):
    script = "import sys, bpscompress; bpscompress.init(); print(*sys.modules)"
    loaded = set(jobs.call([sys.executable, "-c", script]).stdout.split())
    assert loaded & {"numpy", "keras", "mxnet", "tensorflow", "torch"} == {"numpy"}


if __name__ == "__main__":
    print(*public(), sep="\n")
