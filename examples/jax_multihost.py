"""JAX arrays that span processes. Each process saves and loads only its own shards.

With a service running (`make run`): python examples/jax_multihost.py [--ranks 3] [--model-axis 1]
Stop it and start it again: it goes on, also with other processes and on another mesh.
"""

import argparse
import os

import jax
import jax.numpy as jnp
import launcher
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from milepost import ExperimentRun, RemoteCheckpointRecorder, Retention, StepRecord

optimizer = optax.adamw(3e-3)


def initial_state():
    key, first, second = jax.random.split(jax.random.key(0), 3)
    params = {
        "hidden": jax.random.normal(first, (48, 384)) / 7,
        "out": jax.random.normal(second, (384, 12)) / 20,
    }
    return {"params": params, "optimizer": optimizer.init(params), "key": key}


def train_step(state):
    key, draw = jax.random.split(state["key"])
    x = jax.random.normal(draw, (64, 48))

    def loss_of(params):
        return jnp.mean((jax.nn.gelu(x @ params["hidden"]) @ params["out"] - jnp.sin(x[:, :12])) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(state["params"])
    updates, moments = optimizer.update(gradients, state["optimizer"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "optimizer": moments, "key": key}, loss, optax.tree.norm(gradients)


def train(options):
    # On a cluster, `jax.distributed.initialize()` is all that this takes.
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_num_cpu_devices", options.devices)
    address, rank = f"127.0.0.1:{os.environ['MASTER_PORT']}", int(os.environ["RANK"])
    jax.distributed.initialize(
        address, options.ranks, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

    mesh = Mesh(np.array(jax.devices()).reshape(-1, options.model_axis), ("data", "model"))
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], mesh.axis_names))
    shardings = jax.tree.map(lambda each: split if each.ndim else whole, jax.eval_shape(initial_state))
    state = jax.jit(initial_state, out_shardings=shardings)()
    step_once = jax.jit(train_step, out_shardings=(shardings, whole, whole), donate_argnums=0)

    name = os.environ.get("MILEPOST_RUN", "examples/jax-multihost")
    with ExperimentRun(name, retention=Retention(keep_last=3)) as run:
        recorder = RemoteCheckpointRecorder(run)
        entry = recorder.resume(state)  # on every process, like the save
        step = entry.step if entry else 0
        while step < options.steps:
            state, loss, norm = step_once(state)
            step += 1
            run.log_step(StepRecord(step, norm, loss=loss))
            if step % 4 == 0:
                recorder.record_async(state, step=step, metrics={"loss": loss})

    params = jax.tree.leaves(state["params"])
    held = sum(shard.data.size for each in params for shard in each.addressable_shards)
    launcher.report(step, held, multihost_utils.process_allgather(params, tiled=True))
    jax.distributed.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="processes")
    parser.add_argument("--devices", type=int, default=2, help="for each process")
    parser.add_argument("--model-axis", type=int, default=2, help="the mesh's columns")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    launcher.launch(train, options.ranks, options)
