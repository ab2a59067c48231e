"""A HIP file goes through the launcher in passes. A script plays the compiler, and another the cache."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from apex_wheels.compile.launching import _STAND_IN, START
from apex_wheels.compile.progress import compiled_files
from apex_wheels.compile.standalone import files, passes
from apex_wheels.system.scripts import write_script
from tests.support.world import write_files

HIPCC = f"""\
#!/bin/sh
for output; do [ "$before" = -o ] && break; before=$output; done
case " $* " in
  *" -### "*)
    targets=host,hip-amdgcn-amd-amdhsa--gfx90a,hip-amdgcn-amd-amdhsa--gfx942
    inputs="-input=/dev/null -input=$TMPDIR/first -input=$TMPDIR/second"
    echo " \\"$(dirname "$0")/clang-offload-bundler\\" -targets=$targets $inputs $TMPDIR/bundle" >&2
    echo " \\"clang\\" -fcuda-include-gpubinary $TMPDIR/bundle" >&2 ;;
  *" -DBROKEN "*"--offload-arch=gfx942"*) echo "no gfx942" >&2; exit 3 ;;
  *" --cuda-host-only "*) echo "{passes.PLACEHOLDER_TEXT.decode()}" > "$output" ;;
  *) echo "$*" | cut -d " " -f 1-4 > "$output" ;;
esac
"""
PROGRAMS = {
    "hipcc": HIPCC,
    "clang-offload-bundler": '#!/bin/sh\ncat "${3#*=}" "${4#*=}" > "$5"\n',
    "objcopy": '#!/bin/sh\ncat "${1##*=}" > "$3"\n',
    "cache": '#!/bin/sh\necho cache_miss >> "$CCACHE_STATSLOG"\nexec "$@"\n',
    "stand-in": _STAND_IN,
}


@pytest.fixture(params=[True, False], ids=["each pass is cached", "only the file is cached"])
def compile_kernel(request, tmp_path):
    programs = {name: str(write_script(tmp_path / "bin" / name, text)) for name, text in PROGRAMS.items()}
    compiler = {
        "program": programs["hipcc"],
        "kind": "clang",
        "cache": [programs["cache"]],
        "stand_in": programs["stand-in"],
        "identity": "",
        "flags": ["--offload-arch=gfx90a", "--offload-arch=gfx942"],
        "hidden_flags": ["--offload-compress", "-hidden"],
        "lists_headers": request.param,
    }
    plan = {name: str(tmp_path / name) for name in ("tree", "slots", "turns")}
    plan |= {"scratch": str(tmp_path), "compilers": {"device": compiler}, "objcopy": programs["objcopy"]}
    plan |= {"places": [[plan["tree"], "."]], "jobs": 2, "standard": 17, "own_code": "", "unique_id_flag": ""}
    plan |= {"installed": [], "cpu_flags": [], "wavefront": []}
    write_files(tmp_path, {files.LAUNCHER_PLAN: json.dumps(plan), files.CELL: '{"hip": false}'})
    write_files(tmp_path, {files.PRECOMPILED_TEXTS: "{}", "tree/kernel.hip": ""})
    for name in ("tmp", files.RUNNING):
        (tmp_path / name).mkdir()

    def start(module):
        return [sys.executable, "-S", "-E", str(START), module, str(tmp_path / files.LAUNCHER_PLAN)]

    miss = write_script(tmp_path / "bin/miss", f'#!/bin/sh\nexec {shlex.join(start("miss"))} "$@"\n')

    def compile_kernel(flag):
        command = [*start("launcher"), "device", flag, "-c", "kernel.hip", "-o", "kernel.o"]
        env = os.environ | {"APEX_WHEELS_MISS": str(miss)}
        return subprocess.run(command, cwd=plan["tree"], env=env, capture_output=True, text=True)

    return compile_kernel


def test_the_device_passes_are_bundled_in_the_compilers_order(compile_kernel, tmp_path):
    result = compile_kernel("-O3")
    assert result.returncode == 0, result.stderr
    expected = [f"-O3 -hidden --cuda-device-only --offload-arch={target}" for target in ("gfx90a", "gfx942")]
    assert (tmp_path / "tree/kernel.o").read_text().splitlines() == expected
    (line,) = compiled_files(tmp_path)
    assert (line["outcome"], line["passes"], line["whole"]) == ("miss", ["gfx90a", "gfx942", "host"], [])


def test_a_pass_that_fails_gives_the_file_its_message_and_exit_code(compile_kernel):
    result = compile_kernel("-DBROKEN")
    assert result.returncode == 3 and result.stderr.count("no gfx942") == 1


def test_a_flag_that_changes_the_compilers_steps_keeps_the_file_whole(compile_kernel, tmp_path):
    assert compile_kernel("-fgpu-rdc").returncode == 0
    (line,) = compiled_files(tmp_path)
    assert (line["passes"], line["whole"]) == ([], ["-fgpu-rdc"])
