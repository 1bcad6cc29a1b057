import pytest
from hypothesis import given
from hypothesis import strategies as st

from audiobench import InputError
from audiobench.config.sweep import expand, split_sweeps


def setups(*words):
    return [" ".join(variant.overrides) for variant in expand(split_sweeps(words), None)]


def test_lists_multiply_and_may_repeat_a_value():
    assert (
        setups("seed=1,1", "device=cpu", "loader.workers=range(1,3)")
        == ["seed=1 loader.workers=1", "seed=1 loader.workers=2"] * 2
    )


def test_a_key_applies_to_the_options_that_have_it():
    assert setups("backend=torch,dali", "backend.pool=process,thread") == [
        "backend=torch backend.pool=process",
        "backend=torch backend.pool=thread",
        "backend=dali",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["backend=torch,dail"], "Did you mean dali?"),
        (["backend=dali,dali_cpu", "backend.pool=thread"], "belongs to backend=torch"),
        (["loader.workers=1,-1"], "loader.workers=-1 is not valid"),
        (["seed=range(0,1000000000)"], "at most 200"),
        (["backend=glob(*)"], "Cannot sweep"),
    ],
)
def test_a_bad_list_is_refused_before_anything_runs(words, message):
    with pytest.raises(InputError, match=message):
        setups(*words)


@given(
    st.lists(st.sampled_from(["a.json", "s-{0,1}.tar", "é b/", "s-{0..9}.tar", "[a,b]*.tar"]), min_size=1, max_size=4)
)
def test_paths_are_split_between_patterns_and_not_inside_them(paths):
    assert split_sweeps([f"data.path={','.join(paths)}"]) == {"data.path": [f"data.path={path}" for path in paths]}
