"""Config objects of any library are saved, restored and logged as they stand."""

import collections
import sys
import types

import attrs
import ml_collections
import numpy as np
import pydantic
import pytest
from omegaconf import OmegaConf

from milepost._state import classes, labels
from milepost.errors import UnsupportedRecord
from tests.state.memory import Saved, round_trip


class Depth(pydantic.BaseModel, frozen=True):
    depth: int


class Model(pydantic.BaseModel, extra="allow"):
    lr: float
    _note: str = "private"


@attrs.define
class Attrs:
    lr: float
    model: dict


class Plain:
    def __init__(self, **settings):
        vars(self).update(settings)

    def __eq__(self, other):
        return vars(self) == vars(other)


class OwnDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Lenient(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class Doubled(dict):
    def __init__(self, **entries):
        for name, each in entries.items():
            self[name] = each

    def __setattr__(self, name, value):
        object.__setattr__(self, name, value)
        dict.__setitem__(self, name, value)

    __setitem__ = __setattr__


def plain(lr, depth):
    return {"lr": lr, "model": {"depth": depth}}


CONFIGS = {
    "omegaconf": lambda lr, depth: OmegaConf.create(
        plain(lr, depth), flags={"readonly": True, "struct": True}
    ),
    "pydantic": lambda lr, depth: Model(lr=lr, model=Depth(depth=depth)),
    "ml_collections": lambda lr, depth: ml_collections.ConfigDict(plain(lr, depth)).lock(),
    "frozen ml_collections": lambda lr, depth: ml_collections.FrozenConfigDict(plain(lr, depth)),
    "attrs": lambda lr, depth: Attrs(lr, {"depth": depth}),
    "a plain class": lambda lr, depth: Plain(lr=lr, model=Plain(depth=depth)),
    "UserDict": lambda lr, depth: collections.UserDict(plain(lr, depth)),
    **{
        cls.__name__: lambda lr, depth, cls=cls: cls(lr=lr, model=cls(depth=depth))
        for cls in (OwnDict, Dotted, Lenient, Doubled)
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_returns_as_its_own_type_and_loads_in_place(name):
    source, own = CONFIGS[name](0.1, 2), CONFIGS[name](0.5, 9)
    saved = Saved({"config": source})
    resumed = saved.load(into={"config": own}, resuming=True)["config"]
    assert (resumed is own) == ("frozen" not in name)
    for loaded in (saved.load()["config"], resumed):
        assert (type(loaded), loaded) == (type(source), source)
        assert (loaded["lr"] if name == "UserDict" else loaded.lr) == 0.1
    assert saved.load(into={"config": {}})["config"].keys() >= {"lr"}


@pytest.mark.parametrize("name", CONFIGS)
def test_without_its_class_a_config_is_plain_values(name, monkeypatch):
    saved = Saved(CONFIGS[name](0.1, 2))
    monkeypatch.setattr(classes, "sys", types.SimpleNamespace(modules={}))
    monkeypatch.setattr(classes, "_seen", {})
    with pytest.warns(UserWarning, match="plain values stand in"):
        assert saved.load() == plain(0.1, 2)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_is_logged_as_its_values(name):
    config = CONFIGS[name](0.1, 2)
    assert labels.document(config, "config") == plain(0.1, 2)
    assert labels.document({"args": [config]}, "config") == {"args": [plain(0.1, 2)]}


@pytest.mark.parametrize("cls", [OwnDict, Doubled])
def test_the_attributes_of_a_dict_stay_its_entries(cls):
    loaded = round_trip(cls(mean=np.ones(2)))
    loaded.std = 2
    assert (loaded.mean is loaded["mean"], loaded["std"]) == (True, 2)


def test_omegaconf_keeps_interpolations_missing_values_and_flags():
    config = OmegaConf.create(
        {"n": 1, "model": {"n": "${n}", "path": "???", "dir": "${nowhere:x}"}, "of": [1]}
    )
    OmegaConf.set_struct(config, True)
    whole, part, listed = round_trip([config, config.model, config.of])
    assert (OmegaConf.to_yaml(whole), OmegaConf.is_struct(whole)) == (OmegaConf.to_yaml(config), True)
    expected = {"n": 1, "path": "???", "dir": "${nowhere:x}"}
    assert OmegaConf.to_container(part) == labels.document(config, "config")["model"] == expected
    assert (type(listed), listed) == (type(config.of), [1])


def test_a_lazy_field_is_stored_as_its_value():
    config = ml_collections.ConfigDict({"epochs": 2})
    config.steps = config.get_ref("epochs") * 10
    assert round_trip(config).to_dict() == labels.document(config, "config") == {"epochs": 2, "steps": 20}


def test_an_object_of_ones_own_resumes_in_place_and_none_of_its_code_runs(monkeypatch):
    own = Plain(best=0.0, mean=(mean := np.zeros(2)))
    saved = Saved({"meter": Plain(best=0.5, mean=np.ones(2), since=3)})
    monkeypatch.setattr(Plain, "__init__", sys.exit)
    assert saved.load()["meter"].best == 0.5
    saved.load(into={"meter": own}, resuming=True)
    assert (own.best, own.since, mean.tolist()) == (0.5, 3, [1, 1])


def test_a_log_keeps_secrets_and_graphs_of_objects_as_text_and_reads_class_attributes():
    class Settings:
        epochs = 3

    cycle = Plain()
    cycle.back = cycle
    logged = labels.document(Plain(key=pydantic.SecretStr("hunter2"), cycle=cycle, more=Settings()), "config")
    assert logged == {"key": "**********", "cycle": str(cycle), "more": {"epochs": 3}}


def test_a_config_that_holds_code_is_refused_with_the_way_round():
    class Arguments(Plain):
        def to_dict(self):
            return {}

    with pytest.raises(UnsupportedRecord, match=r"'args\.act'.*store to_dict\(\) of 'args'"):
        Saved({"args": Arguments(act=print)})


def test_an_object_at_the_root_keeps_what_it_has_gained():
    own = Plain(step=0)
    round_trip(Plain(step=2, best=0.1), into=own, resuming=True)
    assert own == Plain(step=2, best=0.1)


def test_an_object_that_the_template_holds_twice_can_take_two_values():
    own = Plain(step=0)
    assert round_trip([Plain(step=1), Plain(step=2)], into=[own, own]) == [Plain(step=1), Plain(step=2)]
    assert [each is own for each in round_trip([Plain(step=3)] * 2, into=[own, own])] == [True, True]


def test_attributes_that_copy_a_dicts_entries_are_restored_with_them():
    own = Lenient(a=1)
    vars(own).update(own)
    round_trip({"a": 2}, into=own)
    assert (own["a"], own.a) == (2, 2)


def test_an_omegaconf_option_may_have_been_of_another_kind():
    stored = {"base": {"n": 1}, "sched": None, "opt": "${base}", "path": "???", "text": {"t": r"\${x}"}}
    own = OmegaConf.create({"base": {"n": 0}, "sched": {"a": 1}, "opt": {"n": 5}, "path": "here", "new": 1})
    base = own.base
    round_trip(config := OmegaConf.create(stored), into=own, resuming=True)
    assert (OmegaConf.to_container(own), base.n) == (stored | {"new": 1}, 1)
    assert round_trip(config.text).t == "${x}"
