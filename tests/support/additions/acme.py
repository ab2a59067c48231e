"""A made-up GPU vendor, whose GPU code is only the names of its targets."""

import re
from pathlib import Path

from apex_wheels.binary.gpu_code import Bundle, GpuCode
from apex_wheels.toolchains.base import DeviceCompiler, Sdk, Toolchain


class AcmeCode(GpuCode):
    section = other_sections = ".acme_code"
    target_prefixes = ("acme",)
    providers = library_folders = headers = ()

    def bundles(self, section, budget):
        for names in filter(None, section.read(0, section.size, "Acme's code").decode().split("\0")):
            yield Bundle(frozenset(names.split()), compressed=False)

    def wave_sizes(self, target):
        return (16,)


class Acme(Toolchain):
    name = torch_attribute = "acme"
    title = vendor = "Acme"
    target_pattern = re.compile(r"acme\d+")
    example = "acme1"
    compiler_name = "acmecc"
    compiler_kind = "gcc"
    runtime_header = "acme.h"
    home_variables = ("ACME_HOME",)
    standard_home = Path("/opt/acme")
    code = AcmeCode()

    def short_version(self, version):
        return f"acme{version}"

    def examine(self, home, python, locked_version, log):
        version = self.version_in(python.torch)
        return Sdk(home, version, home / "bin" / self.compiler_name, "acmecc", {self.name: version})

    def sdk_variables(self, home):
        return {"ACME_HOME": str(home)}

    def target_variables(self, targets):
        return {"PYTORCH_ROCM_ARCH": ""}  # the stand-in torch reads it

    def device_compiler(self, request):
        flags = [f'-DTARGETS="{" ".join(request.targets)}"', "-include", "../sdk/include/acme.h"]
        return DeviceCompiler(flags, hidden_flags=[], host_flags=[], unique_id_flag="")

    def detect_gpus(self):
        return []

    def driver_version(self):
        return "none"
