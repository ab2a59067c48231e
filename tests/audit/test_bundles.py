"""The bundle readers, by example and by seeded property tests."""

import contextlib
import io
import random
import struct

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from apex_wheels.binary.budget import Budget
from apex_wheels.binary.window import Malformed, Window
from apex_wheels.toolchains.cuda_code import CudaCode
from apex_wheels.toolchains.rocm_code import RocmCode
from tests.support.binaries import compressed_bundle, nvidia_bundle, plain_bundle

clang_bundles, nvidia_bundles = RocmCode().bundles, CudaCode().bundles
TARGETS = ["gfx90a", "gfx90a:xnack+", "gfx942", "gfx942:sramecc+:xnack-", "gfx1201", "gfx9-4-generic", "amdgcnspirv"]
FORMS = [None, *((version, method) for version in (1, 2, 3) for method in ("zlib", "zstd"))]
# Code that a search for the magic would take for another bundle.
DECOYS = [plain_bundle(["gfx000"]), compressed_bundle(plain_bundle(["gfx000"])), b"CCOB", bytes(70)]


def seeded(test):
    return seed(942)(settings(max_examples=150, deadline=None, database=None)(test))


def read(section, reader=clang_bundles, budget=None):
    return [set(bundle.targets) for bundle in reader(Window.whole(io.BytesIO(section)), budget or Budget())]


def packed(plain, form):
    return compressed_bundle(plain, *form) if form else plain


@st.composite
def clang_bundle(draw):
    code = st.one_of(st.binary(min_size=1, max_size=40), st.sampled_from(DECOYS))
    codes = draw(st.dictionaries(st.sampled_from(TARGETS), code, min_size=1))
    plain = plain_bundle(codes, alignment=draw(st.sampled_from([1, 8, 4096])))
    return set(codes), packed(plain, draw(st.sampled_from(FORMS)))


@st.composite
def fat_binary(draw):
    targets = draw(st.lists(st.sampled_from(["sm_80", "sm_90", "sm_90a", "sm_100f", "compute_90"]), min_size=1))
    return set(targets), nvidia_bundle(targets, draw(st.sampled_from([b"\x7fELFcode", nvidia_bundle(["sm_50"])])))


def sections(bundle):
    return st.lists(st.tuples(bundle, st.sampled_from([0, 1, 7, 4096])), min_size=1, max_size=4)


ANY_SECTION = st.one_of(
    st.tuples(st.just(clang_bundles), sections(clang_bundle())),
    st.tuples(st.just(nvidia_bundles), sections(fat_binary())),
)


def laid_out(parts):
    return b"".join(data + bytes(padding) for (_, data), padding in parts)


@pytest.mark.slow
@seeded
@given(ANY_SECTION)
def test_every_bundle_is_read_and_nothing_else(case):
    reader, parts = case
    assert read(laid_out(parts), reader) == [targets for (targets, _), _ in parts]


@pytest.mark.slow
@seeded
@given(ANY_SECTION, st.data())
def test_a_cut_inside_a_bundle_is_refused(case, data):
    reader, (*before, ((_, last), _)) = case
    section = laid_out(before) + last[: data.draw(st.integers(1, len(last) - 1))]
    with pytest.raises(Malformed):
        read(section, reader)


@pytest.mark.slow
@seeded
@given(ANY_SECTION, st.data())
def test_damage_is_refused_or_leaves_earlier_bundles_alone(case, data):
    reader, (*before, ((_, last), _)) = case
    position = data.draw(st.integers(0, min(len(last) - 1, 160)))
    damage = data.draw(st.one_of(st.binary(min_size=1, max_size=8), st.just(b"\xff" * 8)))
    section = laid_out(before) + last[:position] + damage + last[position + len(damage) :]
    with contextlib.suppress(Malformed):
        assert read(section, reader)[: len(before)] == [targets for (targets, _), _ in before]


@pytest.mark.parametrize("form", FORMS[1:])
def test_one_flipped_bit_in_compressed_code_is_refused(form):
    section = bytearray(packed(plain_bundle(["gfx942"], random.Random(1).randbytes(300_000)), form))
    section[-5000] ^= 1
    with pytest.raises(Malformed, match=r"checksum|does not unpack"):
        read(section)


@pytest.mark.parametrize(
    ("entry", "target"),
    [
        ("hip-amdgcn-amd-amdhsa-gfx906", "gfx906"),
        ("hip-amdgcn-amd-amdhsa-unknown-gfx942", "gfx942"),
        ("hipv4-amdgcn-amd-amdhsa--gfx90a:xnack+:sramecc-", "gfx90a:sramecc-:xnack+"),
        ("hip-spirv64-amd-amdhsa--amdgcnspirv", "amdgcnspirv"),
    ],
)
def test_each_spelling_of_an_entry(entry, target):
    assert read(plain_bundle([entry], prefix="")) == [{target}]


def test_an_empty_entry_is_no_code():
    assert read(plain_bundle({"gfx942": b"", "gfx950": b"code"})) == [{"gfx950"}]
    assert read(nvidia_bundle(["sm_90"], b""), nvidia_bundles) == [set()]


def test_a_huge_count_of_entries_is_refused():
    with pytest.raises(Malformed, match="cut short"):
        read(b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", 2**64 - 1) + bytes(2**20))


def test_a_bundle_that_unpacks_past_its_declared_size_is_refused():
    section = bytearray(compressed_bundle(plain_bundle(["gfx942"], bytes(2**24))))
    section[16:24] = struct.pack("<Q", 1000)
    with pytest.raises(Malformed, match="more than it declares"):
        read(section)


def test_an_unknown_version_is_refused_by_name():
    with pytest.raises(Malformed, match="version 9"):
        read(b"CCOB\x09\x00\x01\x00" + bytes(40))


def test_past_the_allowance_targets_are_still_read_and_the_rest_is_counted():
    bundle = compressed_bundle(plain_bundle(["gfx942"], random.Random(1).randbytes(300_000)))
    budget = Budget()
    budget.limits = budget.limits.changed(verified_bundle_bytes=400_000)
    assert read(bundle * 3, budget=budget) == [{"gfx942"}] * 3
    assert budget.unverified == 2


@pytest.mark.parametrize("limit", [{"records": 10}, {"unpacked_bundle_bytes": 300}])
def test_too_many_or_too_large_bundles_are_refused(limit):
    budget = Budget()
    budget.limits = budget.limits.changed(**limit)
    with pytest.raises(Malformed, match="past the limit"):
        read(compressed_bundle(plain_bundle(["gfx942"]), 1) * 4, budget=budget)
