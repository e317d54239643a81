"""Run by test_jax.py in a process of its own, with a service and MILEPOST_RUN in the environment."""

import collections
import dataclasses
import os
import runpy
import tracemalloc
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from milepost import (
    DeserializeError,
    ExperimentRun,
    HalfPrecisionSettings,
    RecorderError,
    RemoteCheckpointRecorder,
    StepRecord,
    UnsupportedRecord,
)
from tests.rig.process import ROOT
from tests.state.memory import Saved

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
MESH = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    params: dict
    activation: object = dataclasses.field(metadata={"static": True})
    epoch: int = dataclasses.field(default=0, metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Scaled:
    def __init__(self, values, scale):
        self.values, self.scale = values, scale

    def tree_flatten(self):
        return [self.values], self.scale

    @classmethod
    def tree_unflatten(cls, scale, children):
        return cls(*children, scale)


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture
def recorder():
    with ExperimentRun(f"{os.environ['MILEPOST_RUN']}-{uuid.uuid4().hex}") as run:
        yield RemoteCheckpointRecorder(run)


def put(values, *spec, dtype=np.float32):
    return jax.device_put(np.asarray(values, dtype), jax.NamedSharding(MESH, P(*spec)) if spec else None)


def exact(tree):
    def leaf(array):
        assert isinstance(array, jax.Array)
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(array) if is_key else array).tobytes()
        return array.dtype, array.shape, not is_key and array.weak_type, data

    return jax.tree.structure(tree), [leaf(each) for each in jax.tree.leaves(tree)]


def places(tree):
    return [(each.sharding, each.committed) for each in jax.tree.leaves(tree)]


def test_the_example_resumes_on_an_empty_disk_and_ends_as_it_did_unbroken(
    monkeypatch, tmp_path_factory, capsys
):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    unbroken = runpy.run_path(str(ROOT / "examples/jax_optax.py"))
    with ExperimentRun(os.environ["MILEPOST_RUN"], mode="read") as run:
        version, history = RemoteCheckpointRecorder(run).entry(step=400).version, run.steps()
    fork = f"{run.name}-fork"
    ExperimentRun(fork, parent=f"{run.name}@{version}").finish()
    monkeypatch.setenv("MILEPOST_RUN", fork)
    monkeypatch.setenv("MILEPOST_CACHE_DIR", str(tmp_path_factory.mktemp("empty")))
    resumed = runpy.run_path(str(ROOT / "examples/jax_optax.py"))
    assert "starting after step 400" in capsys.readouterr().out
    assert exact(resumed["state"]) == exact(unbroken["state"])
    assert resumed["train_step"]._cache_size() == 1
    with ExperimentRun(fork, mode="read") as run:
        assert run.steps()[-100:] == history[400:]


def test_types_and_bits_survive_with_any_template_and_with_none(recorder):
    params = {"w": put([[-0.0, np.nan], [1e-42, np.inf]]), "half": put([1.5], dtype=jnp.bfloat16)}
    state = {
        "params": params,
        "optimizer": optax.adam(0.1).init(params),
        "keys": Pair(jax.random.split(jax.random.key(1), 3), jax.random.key(2, impl="rbg")),
        "weak": [jnp.asarray(-0.0), jnp.asarray(3), jnp.full((2, 3), 0.1)],
        "odd": [put([1, 0], dtype=each) for each in (bool, jnp.int4, jnp.float8_e4m3fn, np.complex64)],
        "empty": put(np.zeros((0, 3))),
    }
    recorder.record(state)
    abstract = jax.eval_shape(lambda: state)
    for template in (None, abstract, jax.tree.map(lambda each: each, state)):
        loaded = recorder.load(into=template)
        assert (exact(loaded), places(loaded)) == (exact(state), places(state))
    plain = recorder.load(device="numpy")
    assert {type(each) for each in jax.tree.leaves(plain)} == {np.ndarray}
    assert plain["keys"].right.tolist() == jax.random.key_data(state["keys"].right).tolist()
    assert exact(Saved([put([1.5])], HalfPrecisionSettings()).load()) == exact([put([1.5])])


def test_a_weak_template_takes_the_type_that_training_gave_it():
    trained = [put(2, dtype=jnp.bfloat16), put(2), jnp.asarray(2.0), jnp.asarray(7)]
    assert exact(Saved(trained).load(into=[jnp.asarray(0.0), jnp.asarray(0.0), put(0), 0])) == exact(trained)
    assert Saved([7]).load(into=jax.eval_shape(lambda: [0])) == [7]
    assert exact(Saved(trained[0]).load(into=put(0))) == exact(put(2))


def test_arrays_take_the_sharding_of_the_template_whatever_they_had(recorder):
    values = np.arange(4 * 6 * 10).reshape(4, 6, 10)
    specs = [("x", "y"), (None, None, "y"), (("y", "x"),), (None,), ()]
    rows = jax.NamedSharding(MESH, P("x"))
    state = [put(values, *spec) for spec in specs]
    state += [put(values), jax.device_put(jax.random.split(jax.random.key(0), 4), rows), jnp.full(4, 0.5)]
    with jax.default_device(jax.devices()[2]):
        template = [put(values * 0, *spec) for spec in reversed(specs)]
    template.append(jax.device_put(template[0], jax.devices()[3]))
    template += [jax.device_put(each, jax.NamedSharding(MESH, P("y"))) for each in state[-2:]]
    wanted, saved = places(template), Saved(state)
    abstract = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding) for each in template]
    recorder.record(state)
    for loaded in (recorder.load(into=list(template)), saved.load(into=Holder(list(template))).state):
        assert (exact(loaded), places(loaded)) == (exact(state), wanted)
    assert places(saved.load(into=abstract)) == [(sharding, True) for sharding, _ in wanted]
    assert set(places(saved.load(device=rows))) == {(rows, True)}
    assert {each.device for each in saved.load(device="cpu:1")} == {jax.devices()[1]}
    with pytest.raises(DeserializeError, match="cannot make a JAX array"):
        Saved(put([1, 2, 3])).plan(device=rows)
    with pytest.raises(DeserializeError, match="JAX has no device 'cpu:9'"):
        saved.plan(device="cpu:9")

    with set_mesh(jax.make_mesh((4,), ("x",))):
        state = [
            jax.device_put(each, P("x"))
            for each in (values, jnp.full(4, 0.5), jax.random.split(jax.random.key(0), 4))
        ]
        # Before JAX 0.9, eval_shape forgets where the arrays of such a mesh are.
        abstract = jax.eval_shape(lambda tree: tree, state) if jax.__version_info__ >= (0, 9) else state
        loaded = Saved(state).load(into=abstract)
        assert exact(loaded) == exact(state)
        assert all(
            a.sharding.is_equivalent_to(b.sharding, a.ndim) for a, b in zip(loaded, state, strict=True)
        )


def test_64_bit_values_are_never_narrowed(recorder):
    with enable_x64(True):
        state = {"big": put([2**40 + 1] * 2**21, dtype=np.int64), "weak": jnp.asarray(0.1)}
    recorder.record(state)
    narrow = {"big": jax.ShapeDtypeStruct((2**21,), np.int32), "weak": jnp.asarray(0.0)}
    for name in state:
        for options in (
            {},
            {"into": {name: narrow[name]}},
            {"into": {name: 0}},
            {"into": {name: state[name]}},
        ):
            with pytest.raises(DeserializeError, match=r"would narrow \w+64 .*jax_enable_x64"):
                recorder.load(keys=name, strict=False, **options)
    for saved, template in ((np.ones(1), put([0])), (put([1]), jax.ShapeDtypeStruct((1,), np.float64))):
        with pytest.raises(DeserializeError, match="would narrow float64"):
            Saved(saved).plan(into=template)
    assert recorder.load(device="numpy")["weak"] == 0.1 == StepRecord(1, state["weak"]).grad_norm
    with enable_x64(True):
        assert exact(recorder.load()) == exact(state)
        with pytest.raises(DeserializeError, match="would lose information"):
            recorder.load(into=narrow)


def test_a_key_loads_only_into_a_key_of_its_own_generator():
    key = jax.random.key(0, impl="rbg")
    for saved, template in [(key, jax.random.key(0, impl="unsafe_rbg")), (key, jax.random.key_data(key))]:
        for one, other in ((saved, template), (template, saved)):
            with pytest.raises(DeserializeError, match=r"a rbg key in the"):
                Saved(one).plan(into=other)


def test_state_and_numbers_may_be_donated_as_soon_as_the_call_returns(recorder):
    step = jax.jit(lambda tree: jax.tree.map(lambda each: each + 1, tree), donate_argnums=0)
    state = step(
        {
            "w": put(np.zeros((512, 512)), "x"),
            "loss": put(0.5, dtype=jnp.bfloat16),
            "step": put(2, dtype=np.int32),
        }
    )
    recorder.run.log_step(StepRecord(state["step"], grad_norm=put([2]), loss=state["loss"]))
    recorder.run.log_metrics(state["step"], {"loss": state["loss"]})
    saving = recorder.record_async(state, step=state["step"], metrics={"loss": state["loss"]})
    step(state)
    assert all(each.is_deleted() for each in state.values())
    assert (saving.result().step, saving.result().metrics) == (3, {"loss": 1.5})
    recorder.run.flush()
    assert recorder.run.steps() == [StepRecord(3, 2.0, loss=1.5)]
    with pytest.raises(UnsupportedRecord, match=r"'w'.*deleted.*donated"):
        recorder.record_async({"w": state["w"]})
    for bad, why in ((state["loss"], "deleted"), (put([1, 2]), "one real"), (jax.random.key(0), "one real")):
        with pytest.raises(RecorderError, match=why):
            StepRecord(1, bad)
    # What is left of a donated state is enough for a template.
    assert recorder.resume(state).step == 3
    assert (np.asarray(state["w"]) == 1).all() and state["w"].sharding.spec == P("x")


def test_what_has_no_values_here_is_refused():
    with pytest.raises(UnsupportedRecord, match="ShapeDtypeStruct has no values"):
        Saved(jax.ShapeDtypeStruct((), np.float32))
    for use in (Saved, lambda value: StepRecord(1, value)):
        with pytest.raises(RecorderError, match="being traced"):
            jax.eval_shape(use, 1.0)


def test_registered_classes_come_back_with_the_code_of_the_template():
    saved = Saved([Model({"w": put([1])}, jnp.tanh, epoch=3), Scaled({"w": put([2])}, 0.5)])
    assert saved.names == ["0.params.w", "1.0.w"]
    original = Scaled({"w": put([0])}, 0.5)
    model, scaled = saved.load(into=[Model({"w": put([0])}, jnp.tanh), original])
    assert exact(model) == exact(Model({"w": put([1])}, jnp.tanh, epoch=3))
    assert (exact(scaled), original.values["w"][0]) == (exact(Scaled({"w": put([2])}, 0.5)), 0)
    with pytest.raises(DeserializeError, match=r"static data 0\.5 in the checkpoint, 0\.25 in the template"):
        saved.plan(into=[model, Scaled(original.values, 0.25)])
    with pytest.warns(UserWarning, match="Model, so plain.*pass a template"):
        model, scaled = saved.load()
    assert (model.epoch, model.params["w"][0], scaled.values["w"][0], scaled.scale) == (3, 1, 2, 0.5)
    whole = Model({"w": put([1])}, "tanh")
    assert exact(Saved(whole).load()) == exact(whole)


def test_a_subtree_that_the_template_holds_twice_gets_two_sets_of_values():
    state = {"params": {"layer": [put([1])]}, "ema": {"layer": [put([2])]}}
    params = {"layer": [put([0])]}
    assert exact(Saved(state).load(into={"params": params, "ema": params})) == exact(state)
    loaded = Saved(state).load(into={"params": params, "ema": params}, keys="params")
    assert (loaded["params"]["layer"][0], loaded["ema"]["layer"][0]) == (1, 0)


def test_the_host_keeps_no_copy_of_an_array_that_was_saved_or_loaded():
    sharded = put(np.ones((1024, 1024)), "x", "y")
    saved = Saved([sharded, sharded + 1])
    tracemalloc.start()
    try:
        buffer = memoryview(bytearray(1 << 16))
        for offset in range(0, sharded.nbytes, len(buffer)):
            saved.sources[0].read(offset, buffer)
        assert tracemalloc.get_traced_memory()[1] < sharded.nbytes / 4
        restore = saved.plan(device=sharded.sharding)  # one CPU device might adopt the host's memory
        planned = tracemalloc.get_traced_memory()[0]
        restore.sinks[0](0, saved.data[0])
        jax.device_put(0).block_until_ready()  # JAX lets go of its inputs on its next call
        assert tracemalloc.get_traced_memory()[0] < planned - sharded.nbytes / 2
    finally:
        tracemalloc.stop()
