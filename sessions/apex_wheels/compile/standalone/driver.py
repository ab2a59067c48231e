"""Run the tree's own build backend, with the chosen ops and with all extensions compiling at once: REQUEST_JSON."""

from __future__ import annotations

import copy
import difflib
import gc
import importlib
import json
import operator
import os
import re
import runpy
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from . import beginnings, files, kernel_search

if TYPE_CHECKING:
    from typing import Unpack

    from .formats import BuildPlan, DriverRequest


class ExtensionPlanner:
    """Writes down what this build declares, as soon as it is known. A project's `select_ops` gets it too."""

    def __init__(self, request: DriverRequest) -> None:
        self.request = request
        self.plan: BuildPlan = {"style": "classic", "prebuilt": [], "jit": [], "host_only": [], "files": 0}

    def declare(self, **facts: Unpack[BuildPlan]) -> None:
        self.plan.update(facts)
        path = Path(self.request["scratch"], files.BUILD_PLAN)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(self.plan), encoding="utf-8")
        partial.replace(path)

    def refuse(self, reason: str) -> NoReturn:
        self.declare(refusal=reason)
        sys.exit(reason)

    def choose(self, offered: Iterable[str], everything: list[str], default: list[str]) -> list[str]:
        """The ops that the request asks for. `everything` and `default` are what `all` and `default` mean."""
        spellings = {name.lower(): name for name in offered}
        groups = {"all": everything, "default": default, "jit": []}

        def expand(words: list[str]) -> set[str]:
            names: set[str] = set()
            for word in map(str.lower, words):
                if word in groups:
                    names.update(groups[word])
                elif word in spellings:
                    names.add(spellings[word])
                else:
                    close = difflib.get_close_matches(word, spellings, 1)
                    guess = f" Did you mean {spellings[close[0]]}?" if close else ""
                    listed = ", ".join(sorted(spellings.values()))
                    self.refuse(f"This tree has no op {word!r}.{guess} It offers: {listed}.")
            return names

        return sorted(expand(self.request["ops"]) - expand(self.request["skip_ops"]))


def op_name(extension: Any) -> str:
    return str(extension.name.rpartition(".")[2])


def select_extensions(planner: ExtensionPlanner, extensions: list[Any]) -> list[Any]:
    default_ops, tree = planner.request["default_ops"], Path(planner.request["tree"])
    if planner.plan["style"] == "classic" and default_ops:  # a recipe without ops builds all there is
        # The default ops are declared even if setup.py leaves them out, so that the audit misses them.
        everything = [*map(op_name, extensions), *default_ops]
        prebuilt = planner.choose(everything, everything, everything)
        planner.declare(prebuilt=prebuilt)
        extensions = [extension for extension in extensions if op_name(extension) in prebuilt]
    host_only = [
        op_name(extension)
        for extension in extensions
        if not kernel_search.needs_gpu_code(extension, tree, required=op_name(extension) in default_ops)
    ]
    planner.declare(host_only=sorted(host_only), files=sum(len(extension.sources) for extension in extensions))
    return extensions


def write_precompiled_texts(request: DriverRequest, extensions: list[Any]) -> None:
    """The launcher names sources from the tree's root, which may lie above the project."""
    project = Path.cwd()
    seen_from_root = [copy.copy(extension) for extension in extensions]
    for extension in seen_from_root:
        extension.sources = [os.path.relpath(source, request["tree"]) for source in extension.sources]
    os.chdir(request["tree"])
    texts = beginnings.choose_sources(seen_from_root, request["may_precompile"])
    os.chdir(project)
    Path(request["scratch"], files.PRECOMPILED_TEXTS).write_text(json.dumps(texts), encoding="utf-8")


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def stop_if_in_vain(planner: ExtensionPlanner, distribution: Any) -> None:
    """Stop now at what would otherwise fail only after the last file is compiled."""
    name, extensions = distribution.get_name(), distribution.ext_modules
    if normalized(name) != normalized(planner.request["distribution"]):
        planner.declare(other_name=name)
        sys.exit(f"The project is called {name}.")
    # An extension without sources is built by other means, such as CMake, and may well hold kernels.
    all_for_cpu = all(each.sources and not kernel_search.device_sources(each) for each in extensions)
    if planner.request["needs_gpu_code"] and extensions and all_for_cpu:
        planner.declare(no_gpu_source=True)
        sys.exit("No extension has a source file for the GPU.")


def link_to_each_other(extensions: list[Any]) -> bool:
    names = {op_name(extension) for extension in extensions}
    for extension in extensions:
        for word in (*extension.libraries, *extension.extra_objects, *extension.extra_link_args):
            stem = re.split(r"[/:]", str(word))[-1].removeprefix("-l").partition(".")[0]
            if {stem, f"lib{stem}"} & (names - {op_name(extension)}):
                return True
    return False


def build_one(command: Any, extension: Any, *, hip: bool) -> None:
    """`command` is setuptools' `build_ext`."""
    if hip and isinstance(extension.extra_compile_args, dict):
        extension.extra_compile_args.pop("nvcc_dlink", None)  # HIP has no such step; the launcher sees to it
    # ninja works in a folder of its own, from which a relative path leads elsewhere.
    extension.include_dirs = [
        folder if Path(folder).is_absolute() else os.path.normpath(Path.cwd() / folder)
        for folder in extension.include_dirs
    ]
    # Each extension needs its own folder for torch's build.ninja. The object of ../x.cu must stay inside it too.
    levels = max((Path(source).parts.count("..") for source in extension.sources), default=0)
    own_command = copy.copy(command)
    own_command.build_temp = str(Path(command.build_temp, extension.name, *["_"] * levels))
    own_command.build_extension(extension)


def build_all(planner: ExtensionPlanner, command: Any) -> None:
    request, extensions = planner.request, command.extensions
    command.check_extensions_list(extensions)
    stop_if_in_vain(planner, command.distribution)
    write_precompiled_texts(request, extensions)  # by now, setup.py has generated its own headers
    with_kernels = [each.name for each in extensions if op_name(each) not in planner.plan["host_only"]]
    planner.declare(gpu_libraries=sorted(map(command.get_ext_filename, with_kernels)))
    # The launcher holds the job budget, so this only bounds how many wait for it.
    workers = request["jobs"] + 2
    if os.environ.get("MAX_JOBS") == str(request["jobs"]):  # or else the project has chosen its own
        os.environ["MAX_JOBS"] = str(workers)
    if link_to_each_other(extensions):
        workers, queue = 1, extensions
    else:
        queue = sorted(extensions, key=lambda each: -len(each.sources))
    with ThreadPoolExecutor(workers) as pool:
        builds = [pool.submit(build_one, command, extension, hip=request["hip"]) for extension in queue]
        done, waiting = wait(builds, return_when=FIRST_EXCEPTION)
        for build in waiting:
            build.cancel()
        for build in done:
            build.result()


def take_over_setuptools(planner: ExtensionPlanner) -> None:
    from setuptools.command.build_ext import build_ext

    finalize_options = build_ext.finalize_options

    def finalize(command: Any) -> None:
        command.distribution.ext_modules = select_extensions(planner, list(command.distribution.ext_modules or []))
        if hasattr(command, "use_ninja"):  # without ninja, torch goes around the launcher
            command.use_ninja = True
        finalize_options(command)

    build_ext.finalize_options = finalize
    build_ext.build_extensions = lambda command: build_all(planner, command)


def run_backend(planner: ExtensionPlanner) -> None:
    request = planner.request
    module, _, attribute = request["backend"].partition(":")
    backend = importlib.import_module(module)
    if attribute:
        backend = operator.attrgetter(attribute)(backend)
    settings = request["config_settings"] or None
    if request["only_ask"]:
        hook: Any = getattr(backend, "get_requires_for_build_wheel", lambda _: [])
        planner.declare(asks_for=list(hook(settings)))
    else:
        backend.build_wheel(str(Path(request["scratch"], files.OUTPUT)), settings)


def main(request_path: str) -> NoReturn:
    gc.set_threshold(200_000)  # importing torch makes many objects that all stay in use
    request: DriverRequest = json.loads(Path(request_path).read_bytes())
    planner = ExtensionPlanner(request)
    planner.declare()
    sys.path[:1] = [*request["backend_path"], str(Path.cwd())]
    # Python's own flags tell how this Python happened to be built: -g, -march, search paths.
    host = os.environ["CXX"]
    sysconfig.get_config_vars().update(
        CFLAGS="-O2 -DNDEBUG -fwrapv", LDFLAGS="", LDSHARED=f"{host} -shared", LDCXXSHARED=f"{host} -shared"
    )
    if not request["driven_by_cmake"]:
        sysconfig.get_config_vars().update(CC=os.environ["APEX_WHEELS_CC"])  # what setuptools takes without torch
        write_precompiled_texts(request, [])  # setup.py may try the compiler before it declares its extensions
        take_over_setuptools(planner)
    if request["op_selector"]:
        runpy.run_path(request["op_selector"])["select_ops"](planner)
    if planner.plan["style"] == "classic" and "jit" in map(str.lower, request["ops"]):
        planner.refuse("This tree is of the classic style, which has no JIT loader, so it gives no JIT-only wheel.")
    run_backend(planner)
    # Tearing torch down takes half a second and does nothing for us.
    sys.stdout.flush()
    os._exit(0)
