"""TorchLoader's pinned memory and device copies, on a real GPU."""

from itertools import islice

import numpy as np
import pytest

from ckptds import Dataset

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

from ckptds.integrations.torch import TorchLoader  # noqa: E402

PIXELS = np.random.default_rng(0).random((64, 2**16), np.float32)
ROWS = {"x": PIXELS, "id": np.arange(64, dtype=np.uint16), "name": [str(row) for row in range(64)]}


def test_pinned_batches_hold_the_same_values():
    batch = next(iter(TorchLoader(Dataset.from_tensor_slices(ROWS).batch(8), pin_memory=True)))
    assert batch["x"].is_pinned() and batch["id"].is_pinned()
    assert np.array_equal(batch["x"].numpy(), PIXELS[:8])


@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_reach_a_busy_device_intact_across_a_restore(pin_memory):
    ds = Dataset.from_tensor_slices(ROWS).shuffle(seed=1).batch(8).prefetch(2)
    first, second = (TorchLoader(ds, pin_memory=pin_memory, device="cuda") for _ in range(2))
    busy = torch.ones(4096, 4096, device="cuda")
    for _ in range(50):  # The copies queue behind this, while their host buffers are dropped.
        busy @ busy
    batches = list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    batches += second
    assert [batch["id"].tolist() for batch in batches] == [batch["id"].tolist() for batch in ds]
    for batch in batches:
        ids = batch["id"].tolist()
        assert batch["x"].is_cuda and batch["id"].is_cuda
        assert np.array_equal(batch["x"].cpu().numpy(), PIXELS[ids])
        assert batch["name"] == [str(row) for row in ids]


def test_a_rank_without_rows_gets_an_empty_tensor():
    [batch] = TorchLoader(Dataset.range(1).batch(2).distribute(2, 1), pin_memory=True, device="cuda")
    assert batch.is_cuda and batch.shape == (0,)


def test_tensors_that_a_map_put_on_the_gpu_come_back_whole():
    ds = Dataset.range(4).batch(2).map(lambda x: torch.from_numpy(x).cuda())
    assert [batch.numpy().tolist() for batch in TorchLoader(ds, pin_memory=True, device="cpu")] == [[0, 1], [2, 3]]
