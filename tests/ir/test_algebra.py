import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neurodnn.errors import UnsupportedModelError
from neurodnn.ir import algebra
from neurodnn.ir.algebra import compose, shared
from neurodnn.ir.linear import Conv, Dense, Sparse

QUICK = settings(max_examples=150, derandomize=True, deadline=None)
GRIDS = st.tuples(st.sampled_from([1, 2, 4]), st.integers(1, 6), st.integers(1, 6))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def convs(draw, source):
    target, rng = draw(GRIDS), np.random.default_rng(draw(st.integers(0, 9)))
    groups = draw(st.sampled_from([n for n in (1, 2, 4) if n <= min(source[0], target[0])]))
    weight = rng.integers(-2, 3, (target[0], source[0] // groups, *draw(pairs(1, 3)))).astype(float)
    return Conv(weight, source, target, draw(pairs(1, 2)), draw(pairs(-1, 2)), draw(pairs(1, 2)))


def matrix(linear):
    return linear.apply(np.eye(linear.shape[1])).T


FORMS = st.sampled_from([lambda conv: conv, lambda conv: conv, Conv.unrolled, lambda conv: Dense(matrix(conv))])


@QUICK
@given(st.data(), FORMS, FORMS)
def test_a_composition_is_the_product_of_its_matrices(data, first, second):
    inner = data.draw(convs(data.draw(GRIDS)))
    outer = data.draw(convs(inner.target))
    np.testing.assert_allclose(matrix(compose(second(outer), first(inner))), matrix(outer) @ matrix(inner))


@QUICK
@given(st.data(), st.booleans())
def test_sharing_never_changes_a_map(data, disturbed):
    conv = data.draw(convs(data.draw(GRIDS)))
    sparse = conv.unrolled()
    if disturbed:
        sparse = Sparse(sparse.weight[1:], sparse.rows[1:], sparse.columns[1:], sparse.shape)
    np.testing.assert_array_equal(matrix(shared(sparse, conv.source, conv.target)), matrix(sparse))


@pytest.mark.parametrize("stride", [1, 2, 5])
def test_an_unrolled_convolution_is_found_again(stride):
    conv = Conv(np.arange(1.0, 37).reshape(2, 2, 3, 3), (2, 20, 20), (2, 20 // stride, 4), (stride, 5), (1, 1))
    found = shared(conv.unrolled(), conv.source, conv.target)
    assert (found.stride, found.padding, found.weight.tolist()) == (conv.stride, conv.padding, conv.weight.tolist())


def test_a_product_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(algebra, "MAX_WEIGHTS", 99)
    with pytest.raises(UnsupportedModelError, match="unshared weights"):
        compose(Dense(np.ones((10, 1))), Dense(np.ones((1, 10))))
