"""Needed libraries, search paths, floors, the platform tag and undefined symbols."""

import pytest

from apex_wheels.audit import Expectation, audit_wheel, earned_platform_tag
from apex_wheels.records.manifest import Ops
from tests.support.binaries import (
    MACHINE,
    calling,
    defining,
    library,
    nvidia_bundle,
    plain_bundle,
    versioned_library,
    write_wheel,
)

OLD, NEW = "_ZN3c106detail14torchCheckFailEPKc", "_ZN3c106detail14torchCheckFailEPKcj"
STREAM = "_ZN3c103hip19getCurrentHIPStreamEa"
HIP = [plain_bundle(["gfx942"])]


def expect(**fields):
    return Expectation(targets=("gfx942",), toolchain="rocm", ops=Ops(style="classic", prebuilt=("amp_C",)), **fields)


def audited(folder, content, expectation=None, **wheel):
    return audit_wheel(write_wheel(folder, {"apex/amp_C.so": content}, **wheel), expectation)


def needing(folder, soname, version):
    provider = versioned_library(folder / soname, version)
    content = library(calling("versioned"), hip=HIP, links=[provider], flags=["-nostdlib"])
    provider.unlink()
    return content


def write_torch(folder, libraries):
    folder.mkdir(exist_ok=True)
    for name, symbols in libraries.items():
        (folder / name).write_bytes(b"" if symbols is None else library(defining(*symbols), soname=name, module=None))
    return expect(library_dirs=(folder,))


def test_torch_and_the_gpu_runtime_may_be_needed(tmp_path):
    report = audited(tmp_path, library(hip=HIP, needs=["libc10_hip.so", "libamdhip64.so.7", "librccl.so.1"]))
    assert report.ok
    assert report.needed == {"libc10_hip.so": "torch", "libamdhip64.so.7": "rocm", "librccl.so.1": "rocm"} | {
        "libc.so.6": "system"
    }


@pytest.mark.parametrize("soname", ["libcudart.so.12", "libnccl.so.2", "libtorch_cuda.so"])
def test_a_rocm_wheel_needs_no_cuda_library(tmp_path, soname):
    by_code = audited(tmp_path, library(hip=HIP, needs=[soname]))
    by_version = audited(tmp_path, library(needs=[soname]), version="1.9.0+rocm7.2")
    message = f"apex/amp_C.so is for ROCm but needs the other vendor's {soname}."
    assert by_code.problems == by_version.problems == (message,)


def test_a_rocm_wheel_cannot_carry_cuda_inside(tmp_path):
    files = {"_C.so": library(hip=HIP, needs=["libcudart.so.12"]), "libcudart.so.12": library()}
    carried = audit_wheel(write_wheel(tmp_path, files, name="vision"))
    assert carried.problems == ("_C.so is for ROCm but needs the other vendor's libcudart.so.12.",)
    linked_in = audited(tmp_path, library(nvidia=[nvidia_bundle(["sm_90"])]), version="1.9.0+rocm7.2")
    assert linked_in.problems == ("The wheel is named for ROCm, but all its GPU code is NVIDIA's.",)


def test_one_wheel_may_serve_both_vendors(tmp_path):
    files = {
        "lib_cuda.so": library(nvidia=[nvidia_bundle(["sm_90"])], needs=["libcudart.so.12"]),
        "lib_hip.so": library(hip=HIP, needs=["libamdhip64.so.7"]),
    }
    report = audit_wheel(write_wheel(tmp_path, files, name="both"))
    assert (report.ok, report.toolchain) == (True, None)


@pytest.mark.parametrize("soname", ["libjpeg.so.62", "libpython3.12.so.1.0", "/build/torch/lib/libc10.so"])
def test_any_other_library_must_be_in_the_wheel(tmp_path, soname):
    report = audited(tmp_path, library(needs=[soname]))
    assert f"needs {soname}, which neither" in report.problems[0]
    assert report.earned_platform_tag == f"linux_{MACHINE}"


def test_a_library_in_the_wheel_supplies_another(tmp_path):
    files = {
        "vision/_C.so": library(
            calling("decode"), hip=HIP, needs=["libjpeg.so.62"], flags=["-Wl,-rpath,$ORIGIN"], module="_C"
        ),
        "vision/libjpeg.so.62": library(defining("decode"), soname="libjpeg.so.62"),
    }
    expectation = expect(library_dirs=(tmp_path,)).changed(ops=Ops(style="classic", prebuilt=("_C",)))
    report = audit_wheel(write_wheel(tmp_path, files, name="vision"), expectation)
    assert (report.problems, report.needed["libjpeg.so.62"], report.libraries[0].symbols) == ((), "wheel", "resolved")


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
@pytest.mark.parametrize(
    ("path", "ok"),
    [
        ("$ORIGIN/../torch/lib:${ORIGIN}", True),
        ("$ORIGIN:/home/builder/env/lib", False),
        ("build/lib", False),
        ("$ORIGIN:", False),
        ("$ORIGINAL/lib", False),
        ("$ORIGIN/../../../../../../home/builder", False),
    ],
)
def test_search_paths(tmp_path, path, ok, tags):
    report = audited(tmp_path, library(flags=[f"-Wl,{tags},-rpath,{path}"]))
    assert report.libraries[0].runpath == tuple(path.split(":"))
    assert ["searches paths of the machine" in problem for problem in report.problems] == ([] if ok else [True])


@pytest.mark.parametrize(
    ("soname", "version", "earned"),
    [
        ("libc.so.6", "GLIBC_2.2.5", "manylinux_2_17"),
        ("libc.so.6", "GLIBC_2.9", "manylinux_2_17"),
        ("libm.so.6", "GLIBC_2.29", "manylinux_2_31"),
        ("libc.so.6", "GLIBC_ABI_DT_RELR", "manylinux_2_36"),
        ("libc.so.6", "GLIBC_2.43", "manylinux_2_43"),
        ("libc.so.6", "GLIBC_PRIVATE", "linux"),
        ("libstdc++.so.6", "GLIBCXX_3.4.30", "manylinux_2_35"),
        ("libstdc++.so.6", "CXXABI_1.3.13", "manylinux_2_34"),
        ("libstdc++.so.6", "GLIBCXX_3.4.99", "linux"),
        ("libc.so.6", "GLIBC_ABI_NOT_YET_KNOWN", "linux"),
        ("libstdc++.so.6", "CXXABI_FLOAT128", "manylinux_2_24"),
        ("libatomic.so.1", "LIBATOMIC_1.2", "manylinux_2_24"),
        ("libmvec.so.1", "GLIBC_2.2.5", "manylinux_2_24"),
        ("libc.so.6", "GLIBC_2.40", "manylinux_2_40"),
        ("libamdhip64.so.7", "hip_6.0", "manylinux_2_17"),
    ],
)
def test_the_earned_tag_passes_and_an_older_one_is_false(tmp_path, soname, version, earned):
    content = needing(tmp_path, soname, version)
    (tmp_path / "amp_C.so").write_bytes(content)
    assert earned_platform_tag(tmp_path) == f"{earned}_{MACHINE}"
    assert audited(tmp_path, content, tag=f"cp312-cp312-{earned}_{MACHINE}").ok
    assert audited(tmp_path, content, tag=f"cp312-cp312-manylinux2014_{MACHINE}").ok == (earned == "manylinux_2_17")


def test_a_folder_without_libraries_earns_the_oldest_tag(tmp_path):
    (tmp_path / "amp_C.py").write_text("")
    assert earned_platform_tag(tmp_path) == f"manylinux_2_17_{MACHINE}"


@pytest.mark.parametrize("platform", ["any", "linux_s390x", "win_amd64", f"musllinux_1_2_{MACHINE}"])
def test_a_tag_for_another_platform_is_false(tmp_path, platform):
    (problem,) = audited(tmp_path, library(calling("puts")), tag=f"cp312-cp312-{platform}").problems
    assert f"{platform} is false" in problem


def test_a_wheel_for_another_system_is_no_pass(tmp_path):
    wheel = write_wheel(tmp_path, {"x.pyd": b"MZ"}, name="x", tag="cp312-cp312-win_amd64")
    assert "only Linux" in audit_wheel(wheel).problems[0]


@pytest.mark.parametrize(
    ("soname", "version", "setting", "enough", "too_low"),
    [
        ("libc.so.6", "GLIBC_2.34", "max_glibc", "2.34", "2.9"),
        ("libstdc++.so.6", "GLIBCXX_3.4.30", "max_glibcxx", "3.4.30", "3.4.9"),
    ],
)
def test_a_configured_floor(tmp_path, soname, version, setting, enough, too_low):
    content = needing(tmp_path, soname, version)
    assert audited(tmp_path, content, expect(**{setting: enough})).ok
    (problem,) = audited(tmp_path, content, expect(**{setting: too_low})).problems
    assert f"{version}, past {setting} = {too_low}, in apex/amp_C.so" in problem


def test_symbols_resolve_against_one_torch_and_not_another(tmp_path):
    optional = "\nvoid maybe(void) __attribute__((weak)); void other(void) { maybe(); }"
    content = library(calling(OLD, "PyLong_FromLong", "_Py_Dealloc", "puts") + optional, hip=HIP, needs=["libc10.so"])
    # Both define nothing in any real torch, which must not excuse a symbol.
    loaders = {"libtorch.so": [], "libtorch_global_deps.so": []}
    right = audited(tmp_path, content, write_torch(tmp_path / "a", {"libc10.so": [OLD]} | loaders))
    assert (right.problems, right.not_checked, right.libraries[0].symbols) == ((), (), "resolved")
    wrong = audited(tmp_path, content, write_torch(tmp_path / "b", {"libc10.so": [NEW]} | loaders))
    assert (wrong.ok, wrong.libraries[0].symbols) == (False, "missing")
    assert f"define c10::detail::torchCheckFail ({OLD})." in wrong.problems[0]
    assert audited(tmp_path, content).libraries[0].symbols == "not checked"


def test_symbols_are_sought_where_the_loader_would_look(tmp_path):
    expectation = write_torch(tmp_path / "lib", {"libc10.so": [OLD], "libtorch_cpu.so": [NEW]})
    (tmp_path / "runtime").mkdir()
    (tmp_path / "runtime/libamdhip64.so.7").write_bytes(library(defining("hipLaunchKernel")))
    (tmp_path / "lib/libtorch.so").write_bytes(
        library(needs=["libc10.so", "libamdhip64.so.7"], flags=["-Wl,-rpath,$ORIGIN/../runtime"])
    )
    report = audited(
        tmp_path, library(calling(OLD, NEW, "hipLaunchKernel"), hip=HIP, needs=["libtorch.so"]), expectation
    )
    assert f"define c10::detail::torchCheckFail ({NEW})." in report.problems[0]
    assert report.not_checked == ()


@pytest.mark.parametrize("needs", [["libc10.so", "libc10_hip.so"], ["libc10.so"]], ids=["needed", "as-needed"])
@pytest.mark.parametrize("empty", [None, []], ids=["no bytes", "no symbols"])
def test_a_library_that_defines_nothing_excuses_no_symbol(tmp_path, empty, needs):
    expectation = write_torch(tmp_path / "lib", {"libc10.so": [OLD], "libc10_hip.so": empty})
    report = audited(tmp_path, library(calling(OLD, STREAM), hip=HIP, needs=needs), expectation)
    assert (report.ok, report.libraries[0].symbols) == (False, "missing")
    assert STREAM in report.problems[0]


def test_an_absent_runtime_library_excuses_only_what_may_live_in_it(tmp_path):
    expectation = write_torch(tmp_path / "lib", {"libc10.so": [OLD]})
    needs = ["libc10.so", "libhipblaslt.so.1"]
    report = audited(tmp_path, library(calling(OLD, "hipblasLtCreate"), hip=HIP, needs=needs), expectation)
    assert (report.ok, report.libraries[0].symbols) == (True, "not checked")
    assert "1 undefined symbol(s) may be in libhipblaslt.so.1" in report.not_checked[0]

    left_out = "_Z22multi_tensor_adam_cudaiN2at6TensorE"
    report = audited(tmp_path, library(calling(NEW, "hipblasLtCreate", left_out), hip=HIP, needs=needs), expectation)
    assert f"define c10::detail::torchCheckFail ({NEW}), multi_tensor_adam_cuda ({left_out})." in report.problems[0]


def test_a_torch_without_a_needed_library_fails(tmp_path):
    expectation = write_torch(tmp_path / "lib", {"libc10.so": [OLD]})
    report = audited(tmp_path, library(hip=HIP, needs=["libtorch_hip.so"]), expectation)
    assert report.problems == ("apex/amp_C.so needs libtorch_hip.so, which this torch lacks.",)
