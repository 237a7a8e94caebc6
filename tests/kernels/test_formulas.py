"""Formulas give, at other inputs, what the traced code would have given."""

from hypothesis import given
from hypothesis import strategies as st

from hipfind.kernels.formulas import Trace, gcd, least, most


def arithmetic(a, b):
    tiles = -(-a // 8) * most(b, 3)
    if tiles > 40 or not a % 5:
        return [tiles - least(a, b), gcd(a, b, 16), 1 << (a - 1).bit_length(), (-a) % b]
    return [min(a, b), abs(b - a), *divmod(a, b), a & 6]


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 9)), min_size=2, max_size=9))
def test_inputs_that_meet_the_conditions_get_the_codes_own_results(pairs):
    trace = Trace(pairs[0])
    formulas, places = trace.formulas(arithmetic(*trace.inputs))
    assert formulas.evaluate(pairs[0])
    for pair in pairs:
        if values := formulas.evaluate(pair):
            assert [values[place] for place in places] == arithmetic(*pair)


def test_arithmetic_holds_for_any_input_and_reading_a_value_for_that_one_alone():
    trace = Trace([6, 2])
    formulas, (place,) = trace.formulas([most(trace.inputs[0], 10) * "abc".index("abc"[trace.inputs[1]])])
    assert formulas.evaluate([50, 2])[place] == 100
    assert formulas.evaluate([50, 1]) is None
    assert formulas.evaluate([2**62, 2]) is None
