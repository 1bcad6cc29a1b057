import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from audiobench.analysis.quantiles import gamma_quantile, student_quantile

SIZES = st.floats(0, 6).map(lambda exponent: 10**exponent)


@given(SIZES, st.floats(0.9, 0.9995))
def test_students_quantile_is_scipys(freedom, probability):
    assert student_quantile(freedom, probability) == pytest.approx(special.stdtrit(freedom, probability), rel=0.01)


@given(SIZES, st.floats(0.002, 0.998))
def test_the_gamma_quantile_is_scipys(shape, probability):
    assert gamma_quantile(shape, probability) == pytest.approx(special.gammaincinv(shape, probability), rel=1e-3)
