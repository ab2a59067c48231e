"""Stands in for hipcc: g++ does the host pass and the device pass, and the result carries a real offload bundle.

A source can steer it with a line `// stub: sleep SECONDS`, `// stub: exit CODE` or `// stub: meet COUNT`.
"""

import hashlib
import json
import os
import re
import struct
import subprocess
import sys
import time
from pathlib import Path

HIP_ONLY = (
    "--offload-",
    "-cuid=",
    "--sysroot=",
    "--gcc-install-dir=",
    "--rocm-path=",
    "--hip-path=",
    "-fno-gpu-rdc",
    "-fclang-",
    "-Xarch_",
    "-c",
    "-E",
    "-P",
    "-x",
    "hip",
    "-frewrite",
    "-fminimize",
    "-fcolor",
    "-fno-color",
)


def bundle(codes):
    entries = [(f"hipv4-amdgcn-amd-amdhsa--{target}".encode(), code) for target, code in codes.items()]
    offset = 32 + sum(24 + len(name) for name, _ in entries)
    table = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(entries))
    for name, code in entries:
        table += struct.pack("<QQQ", offset, len(code), len(name)) + name
        offset += len(code)
    return table + b"".join(code for _, code in entries)


def obey(source):
    for verb, number in re.findall(r"// stub: (\w+) (\d+)", source.read_text()):
        if verb == "sleep":
            time.sleep(int(number))
        elif verb == "exit":
            sys.exit(int(number))
        elif verb == "meet":  # returns only when that many compilers are running at once
            room = Path(os.environ["STUB_ROOM"])
            (room / str(os.getpid())).touch()
            deadline = time.monotonic() + 60
            while len(list(room.iterdir())) < int(number):
                assert time.monotonic() < deadline, "too few compilers ran at once"
                time.sleep(0.05)


def main(arguments):
    if "--version" in arguments:
        print(f"HIP version: {Path(__file__).with_name('version').read_text()}\nstub clang version 22")
        return 0
    if not any(word.endswith(".hip") for word in arguments):  # a cache asking what compiler this is
        return subprocess.run(["g++", "-D__clang__", *arguments]).returncode
    output = arguments.pop(arguments.index("-o") + 1) if "-o" in arguments else None
    source = Path(next(word for word in arguments if word.endswith(".hip")))
    targets = [word.split("=")[1] for word in arguments if word.startswith("--offload-arch=")]
    rest = [word for word in arguments if not word.startswith(HIP_ONLY) and word not in ("-o", str(source))]
    named = [Path(word.split("=")[1]) for word in arguments if word.startswith("--gcc-install-dir=")]
    program = named[0].parents[3] / "bin" / f"{named[0].parent.name}-g++" if named else "g++"  # whose headers it reads
    include = Path(__file__).parents[1] / "include"
    gxx = [program, "-x", "c++", "-D__HIPCC__", *rest, "-idirafter", os.path.relpath(include)]

    def device_pass(target, *options):
        macros = ["-D__HIP_DEVICE_COMPILE__", *(["-D__GFX9__"] if target.startswith("gfx9") else [])]
        passed = subprocess.run([*gxx, *macros, "-E", *options, source], stdout=subprocess.PIPE)
        return passed.stdout if passed.returncode == 0 else sys.exit(1)

    if "-E" in arguments:
        text = subprocess.check_output([*gxx, "-E", source]) + b"".join(map(device_pass, targets))
        Path(output).write_bytes(text) if output else sys.stdout.buffer.write(text)
        return 0

    def record(event):
        if log := os.environ.get("STUB_LOG"):
            with Path(log).open("a") as stream:
                stream.write(json.dumps({"event": event, "pid": os.getpid(), "arguments": arguments}) + "\n")

    record("start")
    if "-emit-pch" in arguments:
        Path(arguments[arguments.index("-dependency-file") + 2]).write_text(f"object: {source}\n")
        return Path(output).write_bytes(b"")
    obey(source)
    data = bundle({target: b"\x7fELF" + hashlib.sha256(device_pass(target, "-P")).digest() for target in targets})
    planted = '__attribute__((used, aligned(4096), section(".hip_fatbin"))) static const char fatbin[] = "{}";'
    text = f'#include "{source}"\n' + planted.format("".join(f"\\{byte:03o}" for byte in data))
    code = subprocess.run([*gxx, "-iquote.", "-c", "-", "-o", output], input=text.encode()).returncode
    record("end")
    return code


sys.exit(main(sys.argv[1:]))
