import collections
import dataclasses
import enum
import subprocess
import sys
import types
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch

from milepost._state import containers, leaves
from milepost._state.capture.snapshot import snapshot
from milepost._state.precision import HalfPrecisionSettings
from milepost._state.record import Record, record
from milepost._state.restore.plan import Restore
from milepost.errors import DeserializeError, InvalidRequest, UnsupportedRecord
from milepost_core.format import tree
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.tree import Node
from tests.state.memory import Saved, exact, round_trip


@record
@dataclasses.dataclass
class Progress:
    weight: object
    step: int = 0


@record(name="tests.box")
class Box:
    def __init__(self, content, device=None):
        self.content, self.device = content, device

    def into_item(self, settings):
        self.settings = settings
        return self.content

    @classmethod
    def from_item(cls, item, device):
        return cls(item.clone() if isinstance(item, torch.Tensor) else item, device)


def renamed(saved, old, new):
    """The same checkpoint, as if a class of another name had been saved."""
    assert len(old) == len(new)
    packed = msgpack.packb(saved.tree).replace(old.encode(), new.encode())
    saved.tree = tree.parse(msgpack.unpackb(packed), len(saved.tensors))
    return saved


@pytest.mark.parametrize(
    "content", [None, 2**70, bytes(5000), torch.ones(3), [np.ones(1)], {"a": 1}], ids=type
)
def test_a_record_is_rebuilt_from_any_item_once_its_bytes_are_there(content):
    loaded = round_trip(Box(Box(content)), device="cpu")
    assert exact(loaded.content.content) == exact(content)
    assert loaded.device == "cpu"


def test_a_record_gets_the_settings_and_adds_no_level_to_names():
    box = Box({"w": torch.ones(2)})
    saved = Saved({"box": box, "progress": Progress(Box(torch.ones(1)))}, HalfPrecisionSettings())
    assert box.settings == HalfPrecisionSettings()
    assert saved.names == ["box.w", "progress.weight"]


def test_the_decorator_derives_a_record_from_a_dataclass():
    progress = Progress(torch.ones(2), 3)
    assert isinstance(progress, Record)
    assert exact(round_trip(progress)) == exact(progress)
    assert round_trip(Progress(1, 2), convert_records=False) == {"weight": 1, "step": 2}


def test_plain_items_exclude_records_and_objects_with_state():
    assert Saved(Progress(1), convert_records=False).load(convert_records=False) == Progress(1)
    for value in (Box(1), torch.nn.ReLU()):
        with pytest.raises(UnsupportedRecord, match=r"'a'.*save_item takes only plain items"):
            snapshot({"a": value}, None, convert_records=False)


def test_a_given_name_survives_moving_the_class():
    assert b"tests.box" in msgpack.packb(snapshot(Box(1), None).tree)
    assert Restore(Node("list", {"records": ["tests.box"]}, [1]), []).finish().content == [1]


def test_the_decorator_refuses_what_it_cannot_serve():
    with pytest.raises(InvalidRequest, match="only for a plain dataclass"):
        record(type("Plain", (), {}))
    with pytest.raises(InvalidRequest, match="both"):
        record(type("Half", (), {"into_item": lambda self, settings: 1}))
    with pytest.raises(InvalidRequest, match="already belongs"):
        record(name="tests.box")(dataclasses.make_dataclass("Other", []))


def test_classes_that_are_gone_give_stand_ins_and_one_warning():
    point = collections.namedtuple("Point", "x", module="lost_one")
    config = dataclasses.make_dataclass("Config", ["a"], namespace={"__module__": "lost_one"})
    config.__module__ = "lost_one"
    stage = enum.Enum("Stage", {"FIT": "fit"}, module="lost_one")
    saved = Saved([point(1), config(2), stage.FIT, Box([3]), point])
    with pytest.warns(UserWarning, match="lost_two:Point, lost_two:Config") as caught:
        loaded = renamed(renamed(saved, "lost_one", "lost_two"), "tests.box", "tests.bag").load()
    assert len(caught) == 1
    assert loaded == [(1,), types.SimpleNamespace(a=2), "fit", [3], "lost_two:Point"]
    assert (type(loaded[0]).__name__, loaded[0].x) == ("Point", 1)


def test_the_template_supplies_a_class_that_is_found_nowhere_else():
    saved = renamed(Saved([enum.Enum("Stage", "FIT TEST", module="lost_one").TEST]), "lost_one", "lost_new")
    stage = enum.Enum("Stage", "FIT TEST", module="lost_new")
    assert saved.load(into=[stage.FIT]) == [stage.TEST]


@pytest.mark.parametrize(
    "node",
    [
        Node("dataclass", {"class": "this:s", "fields": []}, [], []),
        Node("dataclass", {"class": "lazy_module:Thing", "fields": []}, [], []),
        Node("dataclass", {"class": "subprocess:Popen", "fields": ["args"]}, ["true"], ["args"]),
        Node("dataclass", {"class": f"{__name__}:Progress", "fields": ["other"]}, [1], ["other"]),
        Node("list", {"records": ["subprocess:Popen"]}, ["true"]),
        Node("list", {"class": "subprocess:Popen"}, ["true"]),
        Node("enum", {"class": "builtins:print", "name": "a", "value": 1}),
        Node("flag", {"class": "subprocess:Popen", "name": "a", "value": 1}),
    ],
)
def test_a_checkpoint_cannot_import_or_call_what_it_names(node, monkeypatch):
    lazy = types.ModuleType("lazy_module")
    lazy.__getattr__ = lambda name: pytest.fail("a lazy module was asked")
    monkeypatch.setitem(sys.modules, "lazy_module", lazy)
    with pytest.warns(UserWarning, match="plain values stand in"):
        loaded = Restore(node, []).finish()
    assert type(loaded) in (types.SimpleNamespace, list, int)
    assert "this" not in sys.modules


KINDS = [
    *leaves.KINDS,
    *containers.BASES,
    "tensor",
    "blob",
    "boxed",
    "class",
    "enum",
    "flag",
    "subclass",
    "new",
]
KINDS += ["numpy_dtype", "numpy_scalar", "numpy_str", "torch_dtype", "torch_device", "torch_size"]
DETAILS = [
    *(None, 1, "x", b"\xff", [None], {}, {"records": 1}, {"class": 1, "fields": 1}, {"attributes": 1}),
    *(
        {"index": 0, "dtype": []},
        {"index": 0, "framework": []},
        {"index": 0, "layout": "int8"},
        {"item": [1]},
    ),
]


@pytest.mark.filterwarnings("ignore:no matching class")
@pytest.mark.parametrize("kind", sorted(KINDS))
def test_a_malformed_node_raises_only_deserialize_error(kind):
    refused = 0
    for detail in DETAILS:
        for values, keys in [(None, None), ([Node("list", None, [])], None), ([1], [Node("list", None, [])])]:
            for into in (None, {"a": np.ones(1)}, torch.ones(1), torch.nn.ReLU()):
                try:
                    Restore(
                        Node(kind, detail, values, keys), [TensorInfo("float32", (1,))], into=into
                    ).finish()
                except DeserializeError:
                    refused += 1
    assert refused


WITHOUT_TORCH = """
import importlib, pkgutil, sys
import milepost._state
for module in pkgutil.walk_packages(milepost._state.__path__, "milepost._state."):
    importlib.import_module(module.name)
from milepost._state.rng import RngState
RngState().state_dict()
assert not {"torch", "jax"} & set(sys.modules)

sys.modules["torch"] = None
import msgpack
from milepost_core.format.dtypes import TensorInfo
from milepost_core.format.tree import parse
from milepost._state.restore.plan import Restore
tree, data = msgpack.unpackb(sys.stdin.buffer.read())
restore = Restore(parse(tree, 1), [TensorInfo("bfloat16", (2,))])
restore.sinks[0](0, memoryview(data))
weight, *rest = restore.finish()
print(type(weight).__name__, weight.dtype, weight.astype(float).tolist(), rest)
"""


def test_without_torch_its_tensors_load_as_numpy_arrays():
    weight = torch.nn.Parameter(torch.tensor([1.5, -2], dtype=torch.bfloat16))
    saved = Saved([weight, torch.float16, torch.Size([2])])
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", WITHOUT_TORCH],
        input=msgpack.packb([saved.tree, bytes(saved.data[0])]),
        stdout=subprocess.PIPE,
        check=True,
    )
    assert done.stdout.decode().strip() == "ndarray bfloat16 [1.5, -2.0] ['float16', (2,)]"


def test_the_format_page_lists_every_kind():
    page = (Path(__file__).parents[2] / "docs" / "format-tree.md").read_text()
    assert [kind for kind in KINDS if f"`{kind}`" not in page] == ["new"]
