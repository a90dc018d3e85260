"""Architecture lists as people type them."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from torch_ext_build.spec.archs import Arch, Group, archs_in, format_archs, merge, parse_arch_list


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("7.5 8.0 9.0+PTX", "7.5 8.0 9.0+PTX"),
        ("8.0;9.0", "8.0 9.0"),
        ("8.0,9.0", "8.0 9.0"),
        ("9.0, 8.0 ,8.0;", "8.0 9.0"),
        ('"8.0 9.0"', "8.0 9.0"),
        ("'8.0';'9.0'\r\n", "8.0 9.0"),
        ("\u201c8.0\u00a09.0\u201d", "8.0 9.0"),
        ("8.0\uff0c9.0", "8.0 9.0"),
        ("8.0\\;9.0", "8.0 9.0"),
        ("['8.0', '9.0a']", "8.0 9.0a"),
        ("90 100 120", "9.0 10.0 12.0"),
        ("sm_90a SM80", "8.0 9.0a"),
        ("9.0+ptx", "9.0+PTX"),
        ("9.0 + PTX", "9.0+PTX"),
        ("9.0 9.0+PTX 9.0A", "9.0+PTX 9.0a"),
        ("10.0f;12.0a+PTX", "10.0f 12.0a+PTX"),
        ("80-real;90-real;90-virtual", "8.0 9.0+PTX"),
        ("sm_80 sm_90 compute_90", "8.0 9.0+PTX"),
        ("-arch=sm_86", "8.6"),
        ("-gencode arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a", "8.0 9.0a"),
        ("--generate-code=arch=compute_80,code=[sm_80,compute_80]", "8.0+PTX"),
    ],
)
def test_a_list_is_read_as_meant(typed, meant):
    assert format_archs(merge(parse_arch_list(typed))) == meant


def test_names_are_kept_for_the_plan_to_expand():
    assert parse_arch_list("Ampere+Tegra, HOPPER native+PTX;all-major") == [
        Group("ampere+tegra"),
        Group("hopper"),
        Group("native", ptx=True),
        Group("all-major"),
    ]


@pytest.mark.parametrize("word", ["8", "12", "9.0b", "9.0.1", "8.0+", "gfx90a", "H1000", "$(id)"])
def test_an_entry_that_is_no_architecture_is_named(word):
    with pytest.raises(ValueError, match="is not a GPU architecture") as error:
        parse_arch_list(f"8.0 {word}")
    assert word[0] in str(error.value).split()[0]


def test_a_decimal_comma_is_refused_and_not_read_as_two_entries():
    with pytest.raises(ValueError, match="'8' is not a GPU architecture"):
        parse_arch_list("8,6")


def test_torchs_own_gencode_flags_give_ptx_only_where_they_have_it():
    flags = "-gencode;arch=compute_80,code=sm_80;-gencode;arch=compute_90,code=compute_90"
    assert format_archs(archs_in(flags)) == "8.0 9.0+PTX"


ARCHS = st.builds(
    Arch, st.integers(3, 15), st.integers(0, 9), st.sampled_from(["", "a", "f"]), st.booleans()
)


def gencodes(arch):
    kinds = ["sm", "compute"] if arch.ptx else ["sm"]
    return " ".join(f"-gencode=arch=compute_{arch.code},code={k}_{arch.code}" for k in kinds)


@st.composite
def typed_lists(draw):
    archs = draw(st.lists(ARCHS, min_size=1, max_size=6))
    words = []
    for arch in archs:
        ptx = "+PTX" * arch.ptx
        names = [str(arch), f"{arch.code}{ptx}", f"sm_{arch.code}{ptx}", ";".join(arch.cmake_names)]
        word = draw(st.sampled_from([str.lower, str.upper]))(draw(st.sampled_from(names)))
        word = draw(st.sampled_from([word, gencodes(arch)]))
        quote = draw(st.sampled_from(["", "'", '"']))
        words.append(quote + word + quote + draw(st.text(" ,;\t\n", min_size=1, max_size=3)))
    return archs, "".join(words)


@seed(20240724)
@settings(database=None, deadline=None, max_examples=200)
@given(typed_lists())
def test_any_spelling_of_any_list_gives_that_list(case):
    archs, text = case
    parsed = merge(parse_arch_list(text))
    assert {(a.plain, a.suffix) for a in parsed} == {(a.plain, a.suffix) for a in archs}
    assert {a for a in parsed if a.ptx} == {a for a in archs if a.ptx}
    assert list(parsed) == sorted(set(parsed))


@seed(20240724)
@settings(database=None, deadline=None, max_examples=300)
@given(st.text() | st.text("0123456789.+-_ ;afPTXsm"))
def test_any_text_is_either_refused_or_read_into_entries_that_read_back(text):
    try:
        archs = [entry for entry in parse_arch_list(text) if isinstance(entry, Arch)]
    except ValueError as error:
        assert "GPU architecture" in str(error)
    else:
        assert [parse_arch_list(str(arch))[0] for arch in archs] == archs
