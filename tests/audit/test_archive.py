"""Metadata, sizes, refusals of bad files, and the task."""

import base64
import hashlib
import json
import random
import stat
import struct
import zipfile

import pytest

from apex_wheels.audit import Expectation, audit_wheel, earned_platform_tag
from apex_wheels.binary.budget import LIMITS
from apex_wheels.cli.program import Program, namespace
from apex_wheels.records.manifest import Ops
from apex_wheels.system.errors import StageFailed, UsageError
from tests.support.binaries import (
    TAG,
    calling,
    compressed_bundle,
    library,
    plain_bundle,
    record_row,
    wheel_members,
    write_wheel,
    write_zip,
)

NAME = f"demo-1.9.0-{TAG}.whl"
INFO = "demo-1.9.0.dist-info"
CODE = random.Random(0).randbytes(50_000)


@pytest.fixture(scope="module")
def kernel():
    bundles = [plain_bundle(["gfx942"], CODE), compressed_bundle(plain_bundle(["gfx942"]))]
    return library(
        calling("puts"), hip=bundles, needs=["libamdhip64.so.7"], flags=["-g"], module="fused_layer_norm_cuda"
    )


def members(files=None, **options):
    return wheel_members({"demo.py": "x = 1\n"} | (files or {}), name="demo", **options)


def expect(**fields):
    return Expectation(targets=("gfx942",), toolchain="rocm", ops=Ops(style="classic", prebuilt=()), **fields)


def invoke(capsys, *arguments):
    try:
        Program(namespace=namespace).run(["apex-wheels", "audit", *map(str, arguments)])
        code = 0
    except SystemExit as ending:
        code = ending.code
    return code, *capsys.readouterr()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"demo-1.10.0-{TAG}.whl", "says demo 1.10.0, but METADATA says demo 1.9.0"),
        (f"demo-1.9.0+rocm7-{TAG}.whl", "but its .dist-info folder says demo 1.9.0"),
        (f"other-1.9.0-{TAG}.whl", "says other 1.9.0"),
        (f"demo-1.9.0-{TAG.replace('312', '313')}.whl", "but WHEEL has cp312"),
        (f"demo-1.9.0-2-{TAG}.whl", "build tag '2'"),
        ("demo.zip", "pip would refuse this file name"),
    ],
)
def test_a_renamed_wheel_disagrees_with_itself(tmp_path, name, message):
    assert message in "\n".join(audit_wheel(write_zip(tmp_path / name, members())).problems)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"demo.py": b"x = 2\n"}, "another hash or size for: demo.py"),
        ({"demo.py": None}, "lists files that the wheel lacks: demo.py"),
        ({"extra.pth": b""}, "does not list: extra.pth"),
        ({f"{INFO}/RECORD": None}, "lacks RECORD"),
        ({f"{INFO}/RECORD": b"demo.py,,\n"}, "no SHA-256 or stronger hash for: demo.py"),
        ({f"{INFO}/RECORD": b"demo.py\n"}, "malformed row"),
        ({"second-1.dist-info/METADATA": b""}, "exactly one .dist-info"),
    ],
)
def test_record_agrees_with_the_files(tmp_path, changes, message):
    files = {name: content for name, content in (members() | changes).items() if content is not None}
    assert message in audit_wheel(write_zip(tmp_path / NAME, files)).problems[0]


def test_other_right_spellings_pass(tmp_path):
    wheel = "\ufeffWheel-Version: 1.0\r\nTag: py2-none-any\r\nTag: py3-none-any\r\n"
    metadata = "Name: DEMO\r\nVersion: 1.9\r\n\r\nName: in the description"
    files = members({f"{INFO}/WHEEL": wheel, f"{INFO}/METADATA": metadata, "a, b é.py": ""})
    sha512 = base64.urlsafe_b64encode(hashlib.sha512(files["demo.py"]).digest()).rstrip(b"=")
    sha256 = record_row("", files["demo.py"])[1].encode()
    files[f"{INFO}/RECORD"] = files[f"{INFO}/RECORD"].replace(sha256, b"sha512=" + sha512) + b"\r\n"
    assert audit_wheel(write_zip(tmp_path / "Demo-1.9.0-py2.py3-none-any.whl", files | {"folder/": b""})).problems == ()


def test_an_extension_for_another_python_is_a_problem(tmp_path, kernel):
    wheel = write_wheel(tmp_path, {"amp_C.cpython-311-x86_64-linux-gnu.so": kernel})
    assert "ABI tag is cp312" in audit_wheel(wheel).problems[0]


@pytest.mark.parametrize(
    ("requires", "ok"),
    [
        (["numpy", "Torch (==2.9.1+rocm7.2.4)"], True),
        ([], False),
        (["torch==2.9.1"], False),
        (["torch>=2.9"], False),
        (["torch==2.9.1+rocm7.1"], False),
        (['torch==2.9.1+rocm7.2.4; extra == "gpu"'], False),
        (["torch==2.9.1+rocm7.2.4", "torch<2.9"], False),
    ],
)
def test_the_wheel_requires_exactly_its_torch(tmp_path, requires, ok):
    wheel = write_zip(tmp_path / NAME, members(requires=requires))
    assert audit_wheel(wheel, expect(requires_torch="2.9.1+rocm7.2.4")).ok == ok


def test_size_by_file_and_by_kind(tmp_path, kernel):
    code_object = b"\x7fELF\x02\x01" + bytes(10) + struct.pack("<HH", 3, 224) + bytes(44)
    files = members({"k.so": kernel, "k.cu": "12345", "k.hsaco": code_object})
    size = audit_wheel(write_zip(tmp_path / NAME, files)).size
    assert size.unpacked == sum(map(len, files.values())) == sum(size.kinds.values())
    largest = size.files[0]
    assert (largest.path, largest.size) == ("k.so", len(kernel))
    assert len(CODE) < largest.kinds["device"] < len(CODE) + 8192
    assert largest.kinds["debug"] > 0
    assert size.kinds["device"] == largest.kinds["device"] + len(code_object)
    assert (size.kinds["python"], size.kinds["sources"]) == (6, 5)


def test_a_missing_file_or_a_folder_is_wrong_usage(tmp_path):
    for path in (tmp_path / NAME, tmp_path):
        with pytest.raises(UsageError, match="Name one"):
            audit_wheel(path)


@pytest.mark.parametrize("keep", [0, 0.01, 0.5, 0.999])
def test_a_cut_wheel_is_refused(tmp_path, kernel, keep):
    wheel = write_wheel(tmp_path, {"amp_C.so": kernel})
    wheel.write_bytes(wheel.read_bytes()[: int(wheel.stat().st_size * keep)])
    with pytest.raises(StageFailed, match="not a whole zip archive"):
        audit_wheel(wheel)


@pytest.mark.parametrize("keep", [4, 40, 5000, -1])
def test_a_cut_library_is_refused_by_name(tmp_path, kernel, keep):
    with pytest.raises(StageFailed, match=r"amp_C\.so: .* is cut short"):
        audit_wheel(write_wheel(tmp_path, {"amp_C.so": kernel[:keep]}))
    (tmp_path / "amp_C.so").write_bytes(kernel[:keep])
    with pytest.raises(StageFailed, match="cut short"):
        earned_platform_tag(tmp_path)


def test_a_library_without_a_section_table_is_no_pass(tmp_path, kernel):
    wheel = write_wheel(tmp_path, {"amp_C.so": kernel[:40] + bytes(8) + kernel[48:]})
    assert "no section table" in audit_wheel(wheel).problems[0]


def damaged(data, generator, regions):
    copy = bytearray(data)
    for _ in range(generator.randint(1, 6)):
        copy[generator.choice(generator.choice(regions))] = generator.choice([0, 255, generator.randrange(256)])
    return bytes(copy)


def refusals(wheels, expectation=None):
    """Any other exception fails the test."""
    count = 0
    for wheel in wheels:
        try:
            audit_wheel(wheel, expectation).to_bytes()
        except StageFailed:
            count += 1
    return count


@pytest.mark.slow
def test_a_damaged_library_gets_a_report_or_a_refusal(tmp_path):
    content = library(calling("puts"), hip=[plain_bundle(["gfx942"])])
    generator, regions = random.Random(1), [range(64), range(64, 1600), range(-2000, 0)]
    wheels = (write_wheel(tmp_path, {"amp_C.so": damaged(content, generator, regions)}) for _ in range(300))
    assert 0 < refusals(wheels, expect(library_dirs=(tmp_path,))) < 300


@pytest.mark.slow
def test_a_damaged_archive_gets_a_report_or_a_refusal(tmp_path):
    wheel = write_zip(tmp_path / NAME, members())
    content, generator = wheel.read_bytes(), random.Random(2)

    def wheels():
        for _ in range(1000):
            wheel.write_bytes(damaged(content, generator, [range(len(content))]))
            yield wheel

    assert 0 < refusals(wheels()) < 1000


@pytest.mark.parametrize("name", ["../escape.py", "/etc/escape", "a/../../escape", "..\\escape"])
def test_a_path_that_leads_out_is_refused(tmp_path, name):
    with pytest.raises(StageFailed, match="lead out"):
        audit_wheel(write_zip(tmp_path / NAME, members({name: ""})))


def test_repeats_links_and_other_methods_are_refused(tmp_path):
    with pytest.raises(StageFailed, match="neither stored nor deflated"):
        audit_wheel(write_zip(tmp_path / NAME, members(), zipfile.ZIP_BZIP2))
    link, repeat = zipfile.ZipInfo("apex/csrc"), zipfile.ZipInfo("demo.py")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with pytest.raises(StageFailed, match="symbolic links: apex/csrc"):
        audit_wheel(write_zip(tmp_path / NAME, members() | {link: "../csrc"}))
    with pytest.warns(UserWarning, match="Duplicate"), pytest.raises(StageFailed, match=r"appear twice: demo\.py"):
        audit_wheel(write_zip(tmp_path / NAME, members() | {repeat: ""}))


@pytest.mark.parametrize(("declared", "message"), [(2**40, "limit of 34,359,738,368"), (2**30, "100 times its size")])
def test_a_wheel_that_unpacks_past_the_limit_is_refused_unread(tmp_path, declared, message):
    with zipfile.ZipFile(tmp_path / NAME, "w") as archive:
        archive.writestr("big", "")
        archive.getinfo("big").file_size = declared
    with pytest.raises(StageFailed, match=message):
        audit_wheel(tmp_path / NAME)


@pytest.mark.parametrize("count", [LIMITS.entries + 1, 5_000_000])
def test_too_many_entries_are_refused(tmp_path, count):
    entry = struct.pack("<4s24xH16x", b"PK\x01\x02", 1) + b"a"
    with (tmp_path / NAME).open("wb") as file:
        # Only the first directory is ever read, so the second can be a hole.
        file.write(entry * min(count, LIMITS.entries + 1))
        file.seek(len(entry) * count)
        file.write(struct.pack("<4s4xHHIIH", b"PK\x05\x06", 1, 1, len(entry) * count, 0, 0))
    with pytest.raises(StageFailed, match="past the limit of 100,000"):
        audit_wheel(tmp_path / NAME)


@pytest.mark.parametrize(
    ("name", "size"),
    [("apex-1.9.0.dist-info/METADATA", 2**21), ("apex/op_builder/a.py", 2**21), ("apex-1.9.0.dist-info/RECORD", 2**25)],
)
def test_text_past_the_limit_is_refused_unparsed(tmp_path, name, size):
    files = wheel_members({"apex/git_version_info_installed.py": "installed_ops={'a': False}"})
    with pytest.raises(StageFailed, match=f"past the limit of {size:,} bytes"):
        audit_wheel(write_zip(tmp_path / f"apex-1.9.0-{TAG}.whl", files | {name: b"\n" * (size + 1)}))


def test_the_task_answers_the_four_questions(tmp_path, kernel, capsys):
    code, out, _ = invoke(capsys, write_wheel(tmp_path, {"fused_layer_norm_cuda.so": kernel}))
    assert code == 0
    for text in ("2 (1 compressed)  gfx942", "From ROCm: libamdhip64.so.7", "only names", "device code", "No problems"):
        assert text in out


def test_a_need_of_torchs_cuda_half_is_more_than_a_name(tmp_path, capsys):
    _, out, _ = invoke(capsys, write_wheel(tmp_path, {"mlp_cuda.so": library(needs=["libtorch_cuda.so"])}))
    assert "CUDA libraries needed: libtorch_cuda.so" in out


def test_the_home_of_an_unknown_user_holds_no_file(capsys):
    code, _, error = invoke(capsys, "~no-such-user/apex.whl")
    assert code == 2 and "There is no file" in error


def test_the_task_prints_one_json_document_and_exits_1_on_a_problem(tmp_path, capsys):
    wheel = write_wheel(tmp_path, {"amp_C.so": library(calling("puts"), flags=["-Wl,-rpath,/build"])})
    code, out, error = invoke(capsys, wheel, "--json")
    document = json.loads(out)
    assert (code, document["ok"], len(document["problems"])) == (1, False, 1)
    assert document["sha256"] == hashlib.sha256(wheel.read_bytes()).hexdigest()
    wanted = {"path": "amp_C.so", "targets": [], "needed": ["libc.so.6"], "runpath": ["/build"]}
    assert document["libraries"][0].items() >= wanted.items()
    assert document["libraries"][0]["glibc"].startswith("2.")
    assert "1 problem" in error


def test_a_wheels_own_text_stays_text(tmp_path, capsys):
    name = "[bold]cuda\x1b[2J\n::error::x.py"
    code, out, _ = invoke(capsys, write_zip(tmp_path / NAME, members() | {name: b"x"}))
    assert code == 1
    assert "[bold]cuda" in out
    assert "\x1b" not in out
    assert "\n::error" not in out
