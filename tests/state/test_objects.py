"""Named objects that need neither torch nor JAX."""

import collections
import dataclasses
import random

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointStore, Dataset, GlobalRandom, MismatchError, NotSerializableError
from tests.helpers import carried


class Model:
    def __init__(self, weight=0):
        self.weight = weight

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        if type(state["weight"]) is not type(self.weight):
            raise RuntimeError("another shape")
        self.weight = state["weight"]


@dataclasses.dataclass
class Progress:
    losses: list
    best: float = 9.0


@dataclasses.dataclass(frozen=True)
class Settings:
    rate: float


def data(position=0, seed=0, batch_size=2):
    it = iter(Dataset.range(40).shuffle(seed=seed).batch(batch_size))
    it.advance(position)
    return it


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path)


def test_each_object_gets_its_own_state_back(store):
    def make():
        generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
        return {"data": data(), "loader": ckptds.Loader(Dataset.range(9)), **dict(zip("abc", generators, strict=True))}

    def draw(run):
        return [next(run["data"]).tolist(), next(iter(run["loader"])), *(run[name].random() for name in "abc")]

    saved, fresh = make(), make()
    assert store.restore(fresh) is None
    draw(saved)
    store.save(3, saved, extra="note")
    checkpoint = store.restore(fresh)
    assert draw(fresh) == draw(saved)
    assert (type(checkpoint), checkpoint.step, checkpoint.extra) == (ckptds.Checkpoint, 3, "note")
    assert checkpoint["data"] is fresh["data"]


def test_the_global_generators_are_set_after_whatever_draws_during_a_restore(store):
    class Drawing(Model):
        def load_state_dict(self, state):
            random.random(), np.random.rand()

    def draw():
        return random.gauss(0, 1), np.random.randn()  # Each keeps a second number for its next call.

    run = {"random": GlobalRandom(), "model": Drawing()}
    draw()
    store.save(1, run)
    expected = [draw(), draw()]
    store.restore(run)
    assert [draw(), draw()] == expected


def test_a_missing_or_an_extra_name_is_an_error_whose_advice_works(store):
    store.save(1, {"data": data(3), "model": Model(5)})
    it, model = data(), Model()
    with pytest.raises(MismatchError, match=r"no \['ema'\]: leave those out"):
        store.restore({"data": it, "model": model, "ema": Model()})
    with pytest.raises(MismatchError, match=r"Nothing was passed for \['data'\].*\{'data': None"):
        store.restore({"model": model})
    with pytest.raises(MismatchError, match=r"names \['data', 'model'\]"):
        store.restore(it)
    with pytest.raises(MismatchError, match=r"'data' is a Model.*state of a DatasetIterator"):
        store.restore({"data": model, "model": it})
    assert (it.position, model.weight) == (0, 0)
    checkpoint = store.restore({"model": model, "data": None})
    assert (model.weight, ckptds.describe_state(checkpoint["data"])["position"]) == (5, 3)


def test_a_checkpoint_without_names_says_how_to_move_to_them(store):
    store.save(1, data(3))
    it = data()
    with pytest.raises(MismatchError, match="Pass that iterator alone"):
        store.restore({"data": it})
    store.save(store.restore(it).step, {"data": it})
    assert store.restore({"data": data()})["data"].position == 3


def test_a_refused_data_state_leaves_everything_as_it_was(store):
    store.save(1, {"model": Model(5), "w": np.ones(2), "random": GlobalRandom(), "train": data(3), "valid": data(4)})
    run = {"model": Model(), "w": np.zeros(2), "random": GlobalRandom(), "train": data(1), "valid": data(2, seed=1)}
    random.random()
    before = random.getstate()
    with pytest.raises(MismatchError, match="seed") as caught:
        store.restore(run)
    assert "'valid'" in "".join(caught.value.__notes__)
    assert (run["model"].weight, run["w"].tolist(), run["train"].position, run["valid"].position) == (0, [0, 0], 1, 2)
    assert random.getstate() == before


def test_a_model_that_refuses_its_state_puts_the_data_back(store):
    store.save(1, {"data": data(3), "model": Model(5)})
    it = data(1)
    with pytest.raises(RuntimeError, match="another shape"):
        store.restore({"data": it, "model": Model(0.0)})
    assert it.position == 1


def test_adapt_and_verify_reach_the_objects_that_take_them(store):
    class Foreign(Model):
        def __iter__(self):
            return iter(())

    class Ours(Foreign):
        def load_state_dict(self, state, *, adapt=None, verify=None):
            self.weight = adapt, verify

    store.save(1, {"data": data(3), "foreign": Foreign(5)})
    run = {"data": data(batch_size=3), "foreign": Foreign()}
    store.restore(run, adapt=True)
    assert (next(run["data"]).tolist(), run["foreign"].weight) == (next(data(2, batch_size=3)).tolist(), 5)
    store.save(2, {"data": Ours()})
    assert store.restore({"data": Ours()})["data"].weight == (None, None)
    assert store.restore({"data": Ours()}, adapt=True, verify=False)["data"].weight == (True, False)


def test_values_are_filled_in_place_where_they_can_be_and_replaced_elsewhere(store):
    seen = {
        "counts": collections.Counter("aab"),
        "last": collections.deque([1], 2),
        "by": collections.defaultdict(list),
    }
    store.save(1, {"w": np.ones(2), "p": Progress([2.0], 2.0), "s": Settings(0.1), "epoch": 4, "seen": seen})
    run = {"w": np.zeros(2), "p": Progress([]), "s": Settings(0.5), "epoch": 0, "seen": {}}
    before = dict(run)
    checkpoint = store.restore(run)
    assert (before["w"].tolist(), before["p"], repr(before["seen"])) == ([1, 1], Progress([2.0], 2.0), repr(seen))
    assert (run["s"], run["epoch"], checkpoint["epoch"], before["s"]) == (Settings(0.1), 4, 4, Settings(0.5))


def test_a_template_that_appears_twice_does_not_mix_two_values(store):
    store.save(1, {"moments": {"mean": np.ones(2), "variance": np.full(2, 2.0)}})
    moments = dict.fromkeys(["mean", "variance"], np.zeros(2))
    store.restore({"moments": moments})
    assert [each.tolist() for each in moments.values()] == [[1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ({"w": np.zeros(3)}, r"'tree'\['w'\] has the shape \[3\], but the checkpoint has the shape \[2\]"),
        ({"v": np.zeros(2)}, r"keys \['v'\].*\['w'\] instead"),
        ([np.zeros(2)], "is a list"),
        (collections.namedtuple("Weights", "w")(0), "is a Weights"),
        (Settings(1), "is a Settings"),
    ],
)
def test_a_template_of_another_shape_is_refused_and_none_takes_anything(template, message, store):
    store.save(1, {"tree": {"w": np.ones(2)}})
    with pytest.raises(MismatchError, match=f"{message}.*put None"):
        store.restore({"tree": template})
    assert store.restore({"tree": None})["tree"]["w"].tolist() == [1, 1]


def test_what_cannot_be_restored_is_refused_when_it_is_saved(store):
    cycle = []
    cycle.append(cycle)
    for objects, extra, error, message in [
        ({"data": Dataset.range(3)}, None, TypeError, r"iter\(dataset\)"),
        ({"data": iter([1])}, None, TypeError, "no state methods"),
        ({1: Model()}, None, TypeError, "must be a string"),
        ({"model": Model(len)}, None, NotSerializableError, r"\['model'\]\['state'\]\['weight'\]"),
        ({"models": [Model()]}, None, NotSerializableError, "only as a named object"),
        ({}, Settings(1), NotSerializableError, "only as a named object"),
        ({"cycle": cycle}, None, NotSerializableError, "contains itself"),
    ]:
        with pytest.raises(error, match=message):
            store.save(1, objects, extra)
    assert store.restore({}) is None


def test_a_rank_that_does_not_write_still_takes_its_states(tmp_path):
    taken = []

    class Gathering(Model):
        def state_dict(self):
            taken.append(self.weight)
            return super().state_dict()

    store = CheckpointStore(tmp_path / "run")
    assert store.save(1, {"model": Gathering(7)}, write=False) is None
    assert taken == [7]
    assert store.restore({"model": Model()}) is None


def test_views_stay_views_only_if_the_saved_values_allow(tmp_path):
    def run():
        weights = np.zeros((2, 3))
        return {"weights": weights, "column": weights[::-1, 1], "average": weights[:]}

    saved = run()
    saved["weights"] += np.arange(6).reshape(2, 3)
    saved["average"] = saved["weights"] / 2
    later = carried(tmp_path, saved, run())
    assert all(np.array_equal(later[name], saved[name]) for name in saved)
    assert [np.shares_memory(later[name], later["weights"]) for name in ("column", "average")] == [True, False]


def test_containers_of_arrays_may_have_grown(tmp_path):
    saved = {"s": {"sum": np.ones(1), "best": 0.5}, "top": [np.ones(2), np.zeros(2)]}
    later = carried(tmp_path, saved, {"s": {"sum": np.zeros(1)}, "top": [np.zeros(2)]})
    assert later["s"]["best"] == 0.5 and np.array_equal(later["top"], saved["top"])


def test_a_dataclass_has_its_added_attributes_and_warns_where_it_has_no_template(tmp_path):
    @dataclasses.dataclass
    class Meter:
        name: str = ""

        def __post_init__(self):
            self.total, self.report, self.best, self.losses = 0, print, None, np.zeros(0)

    (meter := Meter("loss")).total = 5
    meter.best, meter.losses = tmp_path, np.ones(2)
    later = carried(tmp_path / "a", {"m": meter}, {"m": Meter()})["m"]
    assert (later.name, later.total, later.report) == ("loss", 5, print)
    assert (later.best, later.losses.tolist()) == (None, [1, 1])
    with pytest.warns(ckptds.CheckpointWarning, match=r"'s'\['best'\].*comes back as a dict"):
        carried(tmp_path / "b", {"s": {"best": meter}}, {"s": {"best": None}})


def test_a_generator_spawns_the_children_that_it_would_have(tmp_path):
    (first := np.random.default_rng()).spawn(1)
    later = carried(tmp_path, {"rng": first}, {"rng": np.random.default_rng()})["rng"]
    assert later.spawn(1)[0].random() == first.spawn(1)[0].random()
