import copy
import math

import numpy as np
import pytest

from circlepass.ir.dims import concrete, declared, is_open, open_dim, symbolic

N, T = open_dim("n"), open_dim("t")


def test_equal_products_are_one_value():
    assert 2 * N * T * 3 == T * 6 * N == copy.deepcopy(N * T * np.int32(6))
    assert len({N, N * 1, T, 2 * N, N * N, 1}) == 5
    assert N * 0 == 0
    assert repr(6 * T * N) == "6*n*t"
    with pytest.raises(AttributeError):
        N.factor = 2


def test_division_is_exact():
    assert 6 * N * T // (2 * T) == 3 * N
    assert 6 * N // N == 6
    assert 6 * N % 3 == N * T % T == 0 % N == 0 // N == 0


@pytest.mark.parametrize(("dividend", "divisor"), [(N, 2), (4, N), (N, T), (N, N * N), (N, 2 * N)])
def test_what_divides_only_at_some_sizes_does_not_divide(dividend, divisor):
    assert dividend % divisor
    with pytest.raises(ArithmeticError, match="at every size"):
        dividend // divisor


def test_a_multiple_follows_its_divisor():
    chain = [1, 1 << 40, N * (1 << 40), N * T * (1 << 40), N * T * (1 << 41)]
    assert sorted(set(chain)) == chain
    assert N > 1 and N >= N and not N <= 1


def test_shapes_get_symbols_and_lose_them():
    dims = symbolic((-1, 4, -1))
    assert list(map(is_open, dims)) == [True, False, True]
    assert dims[0] != dims[2] and dims[0] != symbolic((-1,), "other")[0]
    assert declared((*dims, math.prod(dims))) == (-1, 4, -1, -1)
    assert concrete((*dims, math.prod(dims), -1), 3) == (3, 4, 3, 36, 3)
