"""Prints, as JSON, the interface of whichever version is first on the path.

describe.py names MODULE...    public names, with each function's parameters
describe.py flags MODULE...    the arguments that `python -m MODULE` parses
"""

import argparse
import importlib
import inspect
import json
import runpy
import sys
from unittest import mock

PROTOCOLS = ("__enter__", "__exit__")


def public_names(module):
    """Returns `__all__`, or else the functions and classes that have no underscore."""
    if hasattr(module, "__all__"):
        return module.__all__
    return [name for name, value in vars(module).items() if name[0] != "_" and callable(value)]


def parameters(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": "required" if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def describe(path, value):
    """Yields the dotted name and the description of a value, and of each public member."""
    members = []
    if inspect.ismodule(value):
        yield path, {"kind": "module"}
        members = public_names(value)
    elif inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:] if base.__name__[0] != "_"]
        yield path, {"kind": "class", "bases": bases}
        ours = [base for base in value.__mro__ if base.__module__.startswith("shm_tensor")]
        members = {n for base in ours for n in vars(base) if n[0] != "_" or n in PROTOCOLS}
    elif inspect.isroutine(value):
        yield path, {"kind": "function", "parameters": parameters(value)}
    else:
        yield path, {"kind": "value"}
    for name in members:
        yield from describe(f"{path}.{name}", getattr(value, name))


def names(modules):
    return dict(item for name in modules for item in describe(name, importlib.import_module(name)))


class Parsing(BaseException):
    """Carries a command's parser out of it."""


def parser_of(module):
    def stop(parser, *_):
        raise Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            runpy.run_module(module, run_name="__main__")
    except Parsing as stopped:
        return stopped.args[0]
    raise SystemExit(f"{module} has parsed no arguments")


def describe_parser(command, parser):
    """Yields each command with its arguments: options by each spelling, and the others by place."""
    arguments, place = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from describe_parser(f"{command} {name}", child)
            continue
        place += not action.option_strings
        for key in action.option_strings or [f"argument {place}"]:
            arguments[key] = {
                "values": action.nargs,
                "required": action.required and action.nargs != "*",
                "choices": action.choices and list(action.choices),
                "default": repr(action.default),
            }
    yield command, arguments


def flags(modules):
    return dict(item for name in modules for item in describe_parser(name, parser_of(name)))


if __name__ == "__main__":
    print(json.dumps({"names": names, "flags": flags}[sys.argv[1]](sys.argv[2:])))
