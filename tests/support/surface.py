"""A program that prints, in JSON, what users can name in the version that it runs on.

Its input is the configuration's keys and variables to try. Without any, it takes them from the private tables
of the release, which cannot change.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import runpy
import sys
import tempfile
import typing
from pathlib import Path
from unittest import mock

import typer
from typer.testing import CliRunner

PACKAGES = "ratelimit", "ratelimit_client", "ratelimit_server"
OPERATORS = {
    f"__{name}__"
    for name in ("aenter", "aexit", "bool", "call", "enter", "exit", "getitem", "hash", "iter", "len")
}


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] in PACKAGES


def public_modules(name):
    yield (module := importlib.import_module(name))
    for inner in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not inner.name.startswith("_"):
            yield from public_modules(f"{name}.{inner.name}")


def parameters(function):
    """Each is a name, a kind and a default. `**options: Unpack[Options]` stands for the keys of Options."""
    for each in inspect.signature(function).parameters.values():
        hint = each.annotation
        if isinstance(hint, str) and hint.startswith("Unpack["):
            hint = eval(hint, inspect.unwrap(function).__globals__)
        if each.kind is each.VAR_KEYWORD and typing.get_origin(hint) is typing.Unpack:
            (options,) = typing.get_args(hint)
            for name in options.__annotations__:
                yield name, "KEYWORD_ONLY", None if name in options.__required_keys__ else "unstated"
        elif each.default is each.empty:
            yield each.name, each.kind.name, None
        else:
            yield each.name, each.kind.name, re.sub(r" at 0x\w+", "", repr(each.default))


def described(thing):
    if not inspect.isroutine(thing):
        return {}
    try:
        return {"parameters": list(parameters(thing)), "async": inspect.iscoroutinefunction(thing)}
    except ValueError:  # A built-in one.
        return {}


def members(cls):
    own = [base for base in cls.__mro__ if is_ours(base)]
    for name in {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}:
        if name in OPERATORS or not name.startswith("_"):
            yield name, described(getattr(cls, name, None))
    if is_ours(cls.__init__) or dataclasses.is_dataclass(cls):
        yield "__init__", described(cls.__init__)


def python_names():
    modules = [module for package in PACKAGES for module in public_modules(package)]
    things = {}
    for module in modules:
        defined = [name for name, thing in vars(module).items() if is_ours(thing) and name[0] != "_"]
        things |= {
            f"{module.__name__}.{name}": getattr(module, name) for name in getattr(module, "__all__", defined)
        }
    names = {module.__name__: {} for module in modules}
    for name, thing in things.items():
        names[name] = described(thing)
        if inspect.isclass(thing):
            bases = [other for other, base in things.items() if any(base is each for each in thing.__mro__)]
            names[name]["bases"] = bases + [base.__name__ for base in thing.__mro__ if not is_ours(base)]
            names |= {f"{name}.{member}": about for member, about in members(thing)}
    return names


def the_application():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as called:
        runpy.run_module("ratelimit_server", run_name="__main__")
    return called.call_args.args[0]


def commands(command, path="ratelimit"):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield path, {}
    for each in command.params:
        about = {
            "required": each.required,
            "default": repr(each.default),
            "variable": each.envvar,
            "values": [each.nargs, each.multiple, getattr(each, "is_flag", False)],
        }
        spellings = (
            [f"argument {arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts
        )
        yield from ((f"{path} {spelling}", about) for spelling in spellings)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def words_of_the_release():
    def private(name):
        return importlib.import_module(f"ratelimit_server.{name}")

    settings, limiters = list(private("_config")._SETTING_KEYS), private("_limiter_config")
    source = "".join(file.read_text() for file in Path(limiters.__file__).parent.rglob("*.py"))
    variables = [f"RATELIMIT_{key.upper()}" for key in ("config", "limit", *settings)]
    return {
        "keys": {
            "top": ["limiters", "tokens", *settings],
            "limiter": list(limiters._LIMITER_KEYS),
            "tier": list(limiters._RULE_KEYS),
            "token": list(private("_token_config")._KEYS),
        },
        "variables": sorted({*variables, *re.findall(r'"(RATELIMIT_[A-Z_]+)"', source)}),
        "routes": [*private("_http_api").METHODS, *re.findall(r'[Rr]oute\("(/\w+)"', source)],
    }


def configuration(application, words, file):
    """The keys that `validate` knows, and the variables whose bad value it refuses."""

    def validate(config, **variables):
        file.write_text(json.dumps({"limiters": {"api": "1/s"}} | config))
        return CliRunner().invoke(application, ["validate"], env={"RATELIMIT_CONFIG": str(file)} | variables)

    places = {
        "top": lambda key: {key: "?"},
        "limiter": lambda key: {"limiters": {"api": {"limit": "1/s", key: "?"}}},
        "tier": lambda key: {
            "limiters": {"api": {"limit": "1/s", "tiers": {"pro": {"limit": "2/s", key: "?"}}}}
        },
        "token": lambda key: {"tokens": [{"role": "use", key: "?"}]},
    }
    assert validate({}).exit_code == 0
    assert all("unknown key" in validate(place("made_up")).output for place in places.values())
    return {
        "keys": {
            place: [key for key in keys if "unknown key" not in validate(places[place](key)).output]
            for place, keys in words["keys"].items()
        },
        "variables": [name for name in words["variables"] if validate({}, **{name: "?"}).exit_code == 2],
    }


if __name__ == "__main__":
    words, application = json.load(sys.stdin) or words_of_the_release(), the_application()
    with tempfile.TemporaryDirectory() as directory:
        known = configuration(application, words, Path(directory, "limits.yaml"))
    found = dict(commands(typer.main.get_command(application)))
    json.dump({"words": words, "known": known, "commands": found, "names": python_names()}, sys.stdout)
