import io
import tracemalloc

import numpy as np
import pytest

import ckptds
from ckptds import CheckpointStore, Dataset, GlobalRandom
from ckptds._cli import main
from ckptds.codec import streaming
from tests.helpers import carried

torch = pytest.importorskip("torch")
schedulers = torch.optim.lr_scheduler

SCHEDULERS = {
    "multi_step": lambda optimizer: schedulers.MultiStepLR(optimizer, [2, 5]),
    "one_cycle": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, total_steps=9),
    "cyclic": lambda optimizer: schedulers.CyclicLR(optimizer, 0.01, 0.1, 2),
    "swa": lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.05),
    "sequential": lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LambdaLR(optimizer, lambda n: 1 / (n + 1)), schedulers.MultiStepLR(optimizer, [2])], [4]
    ),
}


def train(folder, steps, make_scheduler, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(1, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    )
    scale = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.AdamW([*model.parameters(), scale])
    scheduler, scaler = make_scheduler(optimizer), torch.amp.GradScaler("cpu", growth_interval=2)
    loader, noise = ckptds.Loader(Dataset.range(12).shuffle().batch(3)), torch.Generator().manual_seed(seed)
    run = {"data": loader, "model": model, "scale": scale, "optimizer": optimizer, "scheduler": scheduler}
    run |= {"scaler": scaler, "noise": noise, "random": GlobalRandom()}
    store = CheckpointStore(folder)
    step = checkpoint.step if (checkpoint := store.restore(run)) else 0
    while True:
        for batch in loader:
            x = torch.tensor(batch, dtype=torch.float32)[:, None] + torch.rand(1, generator=noise)
            optimizer.zero_grad()
            scaler.scale((scale * model(x) - x).square().mean()).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step()
            store.save(step := step + 1, run)
            if step == steps:
                return [each.tolist() for each in (*model.state_dict().values(), scale)], scaler.get_scale()


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:The epoch parameter")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_resumed_run_ends_with_the_same_bits(name, tmp_path):
    train(tmp_path / "broken", 3, SCHEDULERS[name], seed=0)
    assert train(tmp_path / "broken", 8, SCHEDULERS[name], seed=1) == train(tmp_path / "whole", 8, SCHEDULERS[name], 0)


def test_tensors_come_back_as_what_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "SLAB_SIZE", 40)
    grid = torch.arange(60).reshape(3, 4, 5)
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.uint16, torch.complex64]
    tensors = [*(grid.to(dtype) for dtype in dtypes), grid.permute(2, 0, 1), grid[1, 1, 1], grid[:0], grid[:, 1, 1][:1]]
    tensors += [(grid * 1j).conj(), torch.ones(1).expand(30), grid.to_sparse(), torch.ones(2, requires_grad=True)]
    tensors += [torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(grid, requires_grad=False)]
    others = [torch.Size([2]), torch.float16, torch.device("cpu")]
    CheckpointStore(tmp_path).save(1, iter(Dataset.range(1)), (tensors, others))
    found, found_others = CheckpointStore(tmp_path).restore(iter(Dataset.range(1))).extra

    def facts(tensor):
        return type(tensor), tensor.dtype, tensor.layout, tensor.shape, tensor.requires_grad, tensor.to_dense().tolist()

    assert list(map(facts, found)) == list(map(facts, tensors))
    assert repr(found_others) == repr(others)


def test_a_fused_optimizer_of_a_channels_last_model_goes_on_the_same(tmp_path):
    def make():
        model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), fused=True)}

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(27.0).reshape(1, 3, 3, 3)).square().sum().backward()
        optimizer.step()
        return model.weight.tolist(), optimizer.state[model.weight]["exp_avg"].stride()

    saved, fresh = make(), make()
    step(**saved)
    CheckpointStore(tmp_path).save(1, saved)
    CheckpointStore(tmp_path).restore(fresh)
    assert step(**fresh) == step(**saved)


def test_a_saved_buffer_can_still_grow_as_those_of_quantization_do(tmp_path):
    model = torch.nn.BatchNorm1d(1)
    CheckpointStore(tmp_path).save(0, {"model": model})
    assert model.running_mean.resize_(1000).shape == (1000,)


def test_tied_tensors_stay_tied(tmp_path):
    CheckpointStore(tmp_path).save(1, {"weights": [torch.ones(2)] * 2})
    weight = torch.zeros(2)
    found = CheckpointStore(tmp_path).restore({"weights": [weight] * 2})["weights"]
    assert (found[0] is found[1] is weight, weight.tolist()) == (True, [1, 1])


def test_a_tensor_is_saved_a_slab_at_a_time(tmp_path):
    tensors = [torch.ones(2**23), torch.ones(2**12, 2**11).T]
    tracemalloc.start()
    try:
        with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            CheckpointStore(tmp_path).save(1, {"tensors": tensors})
            assert tracemalloc.get_traced_memory()[1] - before < 2**22
    finally:
        tracemalloc.stop()
    assert max(event.cpu_memory_usage for event in profile.events()) == streaming.SLAB_SIZE


def test_tensors_that_would_not_come_back_are_refused(tmp_path):
    class Mine(torch.Tensor):
        pass

    boxed = np.empty(1, object)
    boxed[0] = torch.ones(1)
    for tensor in (torch.ones(1).as_subclass(Mine), torch.ones(1, device="meta"), {torch.ones(1): 1}, boxed):
        with pytest.raises(ckptds.NotSerializableError, match="Convert it"):
            CheckpointStore(tmp_path).save(1, {"tensor": tensor})


def test_the_global_generators_pass_through_torch_load_and_are_not_given_to_another_rank():
    torch.save(GlobalRandom().state_dict(), buffer := io.BytesIO())
    state, expected = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True), torch.rand(3)
    with pytest.warns(ckptds.CheckpointWarning, match="those of rank 1"):
        GlobalRandom().load_state_dict(state | {"rank": 1})
    assert not torch.rand(3).equal(expected)
    GlobalRandom().load_state_dict(state)
    assert torch.rand(3).equal(expected)


def test_inspect_shows_tensors_by_name_and_finds_the_state_in_torchs_own_files(tmp_path, capsys):
    model = torch.nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    torch.nn.init.constant_(model.weight, 0.5)
    assert main(["inspect", str(CheckpointStore(tmp_path).save(1, {"model": model}))]) == 0
    assert "model['weight']  bfloat16[1, 2]  0.5, 0.5" in capsys.readouterr().out
    loader = ckptds.Loader(Dataset.range(9))
    next(iter(loader))
    for options in ({}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}):
        torch.save({"model": model, "loops": [loader.state_dict()]}, tmp_path / "last.ckpt", **options)
        assert main(["inspect", str(tmp_path / "last.ckpt")]) == 0
        assert "position  1" in capsys.readouterr().out
    torch.save(model, tmp_path / "last.ckpt")
    assert main(["inspect", str(tmp_path / "last.ckpt")]) == 2
    assert "torch.save" in capsys.readouterr().err


def test_a_sparse_tensor_is_filled_in_place_and_one_of_another_layout_is_refused(tmp_path):
    def run(scale):
        return {
            "plain": torch.eye(2).to_sparse() * scale,
            "weight": torch.nn.Parameter(torch.eye(2).to_sparse() * scale),
        }

    store, later = CheckpointStore(tmp_path), run(1)
    store.save(1, run(3))
    store.restore(dict(later))
    assert [each.to_dense().tolist() for each in later.values()] == [[[3, 0], [0, 3]]] * 2
    with pytest.raises(ckptds.MismatchError, match="layout"):
        store.restore(later | {"plain": torch.eye(2)})


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_tree_that_began_as_a_models_own_tensors_does_not_overwrite_them(tmp_path, is_copied):
    def run():
        model = torch.nn.Linear(2, 2, bias=False)
        return {"best": model.state_dict(), "model": model}

    saved = run()
    saved["model"].weight.data.fill_(1)
    if is_copied:
        saved["best"] = {"weight": saved["model"].weight.detach().clone()}
    saved["model"].weight.data.fill_(2)
    later = carried(tmp_path, saved, run())
    assert later["model"].weight.unique().tolist() == [2]
    assert later["best"]["weight"].unique().tolist() == [1 if is_copied else 2]
    assert (later["best"]["weight"].data_ptr() == later["model"].weight.data_ptr()) != is_copied


def test_no_tensor_is_cast_or_squeezed_into_its_template(tmp_path):
    saved = {"total": torch.tensor(0) + 0.5, "row": torch.arange(3.0), "sums": torch.ones(2).double()}
    later = carried(
        tmp_path / "a", saved, {"total": torch.tensor(0), "row": torch.zeros(1).expand(3), "sums": torch.ones(2)}
    )
    assert later["sums"].dtype == torch.float64
    assert (later["total"].item(), later["row"].tolist()) == (0.5, [0, 1, 2])
    with pytest.raises(ckptds.MismatchError, match="dtype"):
        carried(
            tmp_path / "b", {"w": torch.nn.Linear(1, 1).state_dict()}, {"w": torch.nn.Linear(1, 1).half().state_dict()}
        )
