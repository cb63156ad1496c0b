import subprocess
import sys

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointStore, Dataset
from ckptds._cli import main

jax = pytest.importorskip("jax")
jnp = jax.numpy


def facts(tree):
    def of(leaf):
        if not isinstance(leaf, jax.Array):
            return type(leaf), leaf
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.typeof(leaf), np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return jax.tree.structure(tree), list(map(of, jax.tree.leaves(tree)))


def test_arrays_and_keys_come_back_as_what_they_were(tmp_path, capsys):
    def make(n):
        keys = [jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg")), jax.random.PRNGKey(n)]
        weak = [jnp.asarray(n + 0.5), jnp.full(2, n)]
        return {"w": jnp.full((2, 3), n, jnp.bfloat16), "keys": keys, "weak": weak, "empty": jnp.zeros(0), "no": None}

    store, template = CheckpointStore(tmp_path), make(0)
    path = store.save(1, {"tree": make(1)}, extra=make(2))
    for given in (template, None, jax.eval_shape(lambda: make(0))):
        run = {"tree": given}
        checkpoint = store.restore(run)
        assert facts([checkpoint["tree"], run["tree"], checkpoint.extra]) == facts([make(1), make(1), make(2)])
    assert facts(template) == facts(make(0))
    assert main(["inspect", str(path)]) == 0
    assert "tree['w'] bfloat16[2, 3] 1, 1," in " ".join(capsys.readouterr().out.split())


def test_a_flax_and_optax_run_resumes_with_the_same_bits(tmp_path):
    optax, train_state = pytest.importorskip("optax"), pytest.importorskip("flax.training.train_state")
    optimizer = optax.chain(optax.clip(1.0), optax.adam(0.1))

    def train(folder, steps):
        state = train_state.TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optimizer)
        store, data, key = CheckpointStore(folder), iter(Dataset.range(20).shuffle().batch(2)), jax.random.key(0)
        if checkpoint := store.restore({"data": data, "state": state, "key": key}):
            state, key = checkpoint["state"], checkpoint["key"]
        while state.step < steps:
            key, now = jax.random.split(key)
            state = state.apply_gradients(grads={"w": next(data) * jax.random.normal(now, (2,))})
            store.save(int(state.step), {"data": data, "state": state, "key": key})
        return state

    state = train(tmp_path / "broken", 2)
    assert facts(train(tmp_path / "broken", 4)) == facts(train(tmp_path / "whole", 4))
    with pytest.raises(ckptds.NotSerializableError, match="only as a named object"):
        CheckpointStore(tmp_path).save(1, {}, extra=state)


def test_an_nnx_model_and_its_optimizer_are_restored_in_place(tmp_path):
    optax, nnx = pytest.importorskip("optax"), pytest.importorskip("flax.nnx")

    def make(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.ones((4, 2))).sum())(model))
        return facts(jax.tree.leaves([nnx.state(model), nnx.state(optimizer)]))

    saved, fresh = make(0), make(1)
    step(**saved)
    CheckpointStore(tmp_path).save(1, saved)
    CheckpointStore(tmp_path).restore(dict(fresh))
    assert step(**fresh) == step(**saved)


def test_an_array_is_never_narrowed_and_a_donated_one_is_refused(tmp_path):
    store = CheckpointStore(tmp_path)
    with jax.enable_x64():
        store.save(1, {"w": jnp.ones(1, jnp.float64)})
    with pytest.raises(ckptds.MismatchError, match="jax_enable_x64"):
        store.restore({"w": None})
    with jax.enable_x64():
        assert store.restore({"w": None})["w"].dtype == np.float64
    (gone := jnp.ones(1)).delete()
    with pytest.raises(ckptds.NotSerializableError, match="donated"):
        store.save(2, {"w": gone})


def test_a_sharded_array_takes_its_templates_sharding(tmp_path):
    code = """
import sys, jax, numpy as np, ckptds, ckptds.codec.streaming
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
ckptds.codec.streaming.SLAB_SIZE = 20
store, grid = ckptds.CheckpointStore(sys.argv[1]), np.arange(24, dtype="f4").reshape(4, 6)
for mesh in (jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.make_mesh((2,), ("x",))):
    rows, columns = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P(None, "x")))
    store.save(1, {"w": (saved := jax.device_put(grid, rows))})
    found = store.restore({"w": jax.device_put(0 * grid, columns)})["w"]
    assert found.sharding == columns and np.array_equal(found, grid)
    assert saved._npy_value is None, "the whole array was copied to the host"
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_any_nnx_object_is_restored_in_place_wherever_it_lies(tmp_path):
    nnx = pytest.importorskip("flax.nnx")

    def make(seed):
        model, critic = (nnx.Linear(1, 1, rngs=nnx.Rngs(seed + each)) for each in range(2))
        average = nnx.EMA(model, 0.5)
        return [critic, average], {"average": average, "parts": {"critics": [critic], "step": seed}}

    (saved, run), (fresh, later) = make(0), make(5)
    CheckpointStore(tmp_path).save(1, run)
    CheckpointStore(tmp_path).restore(later)
    assert facts(jax.tree.leaves(nnx.state(fresh))) == facts(jax.tree.leaves(nnx.state(saved)))
    assert later["parts"] == {"critics": fresh[:1], "step": 0}


def test_nnx_rngs_are_saved_without_a_draw(tmp_path):
    nnx = pytest.importorskip("flax.nnx")
    first, later, untouched = nnx.Rngs(0), nnx.Rngs(1), nnx.Rngs(0)
    first(), untouched()
    CheckpointStore(tmp_path).save(1, {"rngs": first})
    CheckpointStore(tmp_path).restore({"rngs": later})
    assert first() == later() == untouched()
