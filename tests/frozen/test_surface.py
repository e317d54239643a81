"""A program written against a release keeps working. Lightning and the Trainer have their own such test."""

import importlib
import json

import pytest
import typer

from milepost import results
from milepost.cli.main import app
from milepost.filesystem import MilepostFileSystem
from milepost_server.settings import Settings
from tests.frozen import promises

INTEGRATIONS = [
    f"milepost.integrations.{name}" for name in ("accelerate", "dcp", "deepspeed", "fabric", "torch")
]


@pytest.mark.parametrize("module", ["milepost", *INTEGRATIONS])
def test_the_public_names_and_their_arguments_are_as_released(module):
    promises.check_module(importlib.import_module(module))


def test_the_filesystem_takes_the_options_that_were_released():
    """Its methods are those of fsspec, whose own suite checks them."""
    lines = promises.describe(MilepostFileSystem, "MilepostFileSystem")
    promises.check("milepost.filesystem.txt", (line for line in lines if "__init__" in line))


def test_what_calls_return_has_the_fields_that_were_released():
    lines = (line for name in results.__all__ for line in promises.describe(getattr(results, name), name))
    promises.check("results.txt", (line for line in lines if "__init__" not in line))


def test_the_commands_flags_and_settings_are_as_released():
    def lines(command, name):
        yield " ".join([name, *("|".join(each.opts) for each in command.params)])
        for inner, each in sorted(getattr(command, "commands", {}).items()):
            yield from lines(each, f"{name} {inner}")

    settings = [f"MILEPOST_{name.upper()}" for name in Settings.model_fields]
    promises.check("commands.txt", [*lines(typer.main.get_command(app), "milepost"), *settings])


def test_the_openapi_document_is_as_released(service):
    def without_prose(value):
        if isinstance(value, dict):
            prose = {key for key in ("title", "summary", "description") if isinstance(value.get(key), str)}
            return {key: without_prose(each) for key, each in value.items() if key not in prose}
        return [without_prose(each) for each in value] if isinstance(value, list) else value

    document = without_prose(service.request("GET", "/openapi.json").json())
    parts = {
        f"{method.upper()} {path}": each
        for path, item in document["paths"].items()
        for method, each in item.items()
    }
    parts |= document["components"]["schemas"]
    promises.check(
        "openapi.txt", (f"{name} {json.dumps(parts[name], sort_keys=True)}" for name in sorted(parts))
    )


@pytest.mark.parametrize(
    ("released", "kept", "breaking"),
    [
        (
            "f(a, b=1, *c=2)",
            "f(a, b=1, d=0, *e=0, *c=2)",
            ["f(b=1, a, *c=2)", "f(a, b=2, *c=2)", "f(a, b=1)"],
        ),
        ("f(a)", "f(a, *b=1)", ["g(a)", "f(a, b)", "f(a, *b)"]),
        ("f(**{a, b})", "f(**{c, b, a})", ["f(**{a})"]),
        ("milepost ls place --all|-a", "milepost ls place --new --all|-a", ["milepost ls place --all"]),
        (
            'GET /{p}/x {"parameters": [{"name": "a"}]}',
            'GET /{p}/x {"parameters": [{"name": "b"}, {"name": "a"}]}',
            ['GET /{p}/x {"parameters": []}', 'GET /{p}/x {"parameters": [{"name": "a", "required": true}]}'],
        ),
        ('T {"required": ["a"]}', 'T {"required": ["a"], "x": 1}', ['T {"required": ["a", "b"]}']),
    ],
)
def test_a_released_surface_may_only_be_added_to(released, kept, breaking):
    assert promises.broken([released], [kept]) == []
    assert [line for line in breaking if not promises.broken([released], [line])] == []
