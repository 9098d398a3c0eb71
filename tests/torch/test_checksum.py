"""The checksum by which replicas are compared: it follows the values, and nothing else."""

import random

import pytest
import torch

from hvd.torch._checksum import checksums, joint_checksum

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
# Small, about one row of sums, a whole and even number of rows, and many.
SHAPES = [(2, 3), (90, 91), (4093, 8), (300, 301)]


@pytest.fixture(params=[joint_checksum, lambda each: tuple(checksums(each))], ids=["joint", "each"])
def checksum(request):
    return request.param


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_does_not_depend_on_where_the_values_lie(checksum, dtype, shape):
    torch.manual_seed(0)
    values = torch.randn(shape, dtype=dtype)
    shifted = torch.cat([values.new_zeros(1), values.flatten()])[1:].view(shape)
    strided = torch.stack([values, values], -1)[..., 0]
    conjugated = values.conj().resolve_conj().conj()
    for same in shifted, strided, conjugated, values.T.contiguous().T, torch.nn.Parameter(values):
        assert checksum([same]) == checksum([values])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_shows_what_keeps_a_sum_or_a_norm(checksum, dtype, shape):
    torch.manual_seed(0)
    values = torch.randn(shape, dtype=dtype)
    versions = values, -values, 2 * values, values.flip(0), values.roll(1, 1), values.T
    assert len({checksum([each]) for each in versions}) == len(versions)


def test_it_shows_any_one_bit_of_many_tensors(checksum):
    draw = random.Random(0)
    torch.manual_seed(0)
    lengths = [draw.choice([1, 7, 64]) for _ in range(1500)] + [20_000, 100_003]
    tensors = [torch.randn(length, dtype=draw.choice(DTYPES)) for length in lengths]
    before = checksum(tensors)
    for tensor in draw.sample(tensors, 20) + tensors[-2:] * 10:
        data = tensor.view(torch.uint8)
        place, bit = draw.randrange(len(data)), 1 << draw.randrange(8)
        data[place] ^= bit
        assert checksum(tensors) != before
        data[place] ^= bit
    assert checksum(tensors) == before


def test_scalars_and_empty_tensors(checksum):
    table = torch.arange(6.0).view(2, 3)
    for lone in table[1, 1], table[1:, 1]:
        assert checksum([lone, table[:0]]) == checksum([torch.tensor([4.0]), torch.empty(0)])


def test_a_sparse_tensor_is_its_summed_entries_and_their_places(checksum):
    def of(indices, values):
        return checksum([torch.sparse_coo_tensor([indices], values, (4,), check_invariants=True)])

    assert of([2, 0, 2], [1.0, 5.0, 2.0]) == of([0, 2], [5.0, 3.0]) != of([0, 3], [5.0, 3.0])
