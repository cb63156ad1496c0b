import numpy as np
import pytest

from ckptds.kernel.randomness import draws, permutation, permute


def test_draws_are_splitmix64():
    """The first outputs of the reference generator for the seed 1234567."""
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    assert draws(1234567, 0, 4).tolist() == expected
    assert draws(1234567, 2, 2).tolist() == expected[2:]


@pytest.mark.parametrize("length", [2**bits + step for bits in range(1, 22) for step in (-1, 0, 1)])
def test_a_permutation_is_a_bijection_around_every_power_of_two(length):
    assert np.array_equal(np.sort(permutation(length, length)), np.arange(length))


@pytest.mark.parametrize("length", [min(2**bits + step, 2**63 - 1) for bits in range(22, 64) for step in (-1, 1)])
def test_a_huge_permutation_stays_in_range_without_collisions(length):
    values = permute(7, length, np.concatenate([np.arange(2000), length - 1 - np.arange(2000)]))
    assert len(set(values.tolist())) == 4000
    assert 0 <= values.min() < length // 100 < length - length // 100 < values.max() < length


@pytest.mark.parametrize("length", [16_384, 16_385, 65_536, 300_000])
def test_neighbours_land_independently(length):
    order = permutation(1, length)
    for other in order[1:], np.arange(length):
        size = len(other)
        cells = np.bincount(order[:size] * 16 // length * 16 + other * 16 // length)
        assert np.sum((cells - size / 256) ** 2 / (size / 256)) < 330  # Chi-squared, 225 degrees.


@pytest.mark.parametrize("length", [16_385, 65_536, 10**6])
@pytest.mark.parametrize("part", [lambda values, length: values * 8 // length, lambda values, _: values % 8])
def test_over_keys_a_pair_of_indices_lands_anywhere(length, part):
    landed = part(np.array([permute(key, length, np.array([0, 1, 256])) for key in range(0, 2**62, 2**51)]), length)
    for other in 1, 2:
        cells = np.bincount(landed[:, 0] * 8 + landed[:, other], minlength=64)
        assert np.sum((cells - 32) ** 2 / 32) < 115  # Chi-squared, 63 degrees.
