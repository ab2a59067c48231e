"""Run the tree's own build backend, with the chosen ops and with all extensions compiling at once: REQUEST_JSON."""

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

if TYPE_CHECKING or __package__:
    from . import kernel_search, launcher, precompile
else:
    import kernel_search
    import launcher
    import precompile

Request = dict[str, Any]


class Plan:
    """What this build declares, written down for the caller as soon as it is known."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.facts: dict[str, Any] = {"style": "classic", "prebuilt": [], "jit": [], "host_only": [], "files": 0}

    def declare(self, **facts: Any) -> None:
        self.facts.update(facts)
        partial = Path(self.request["plan"] + ".partial")
        partial.write_text(json.dumps(self.facts), encoding="utf-8")
        partial.replace(self.request["plan"])

    def refuse(self, reason: str) -> NoReturn:
        self.declare(refusal=reason)
        sys.exit(reason)

    def choose(self, offered: Iterable[str], everything: list[str], default: list[str]) -> list[str]:
        spellings = {name.lower(): name for name in offered}
        groups = {"all": everything, "default": default, "jit": []}

        def expand(words: list[str]) -> set[str]:
            names: set[str] = set()
            for word in map(str.lower, words):
                if word not in groups and word not in spellings:
                    close = "".join(
                        f" Did you mean {spellings[n]}?" for n in difflib.get_close_matches(word, spellings, 1)
                    )
                    self.refuse(
                        f"This tree has no op {word!r}.{close} It offers: {', '.join(sorted(spellings.values()))}."
                    )
                names.update(groups[word] if word in groups else [spellings[word]])
            return names

        return sorted(expand(self.request["ops"]) - expand(self.request["skip_ops"]))


def op_name(extension: Any) -> str:
    return str(extension.name.rpartition(".")[2])


def select_extensions(plan: Plan, extensions: list[Any]) -> list[Any]:
    if plan.facts["style"] == "classic" and plan.request["default_ops"]:  # a recipe without ops builds all there is
        names = [op_name(extension) for extension in extensions]
        # The default ops are declared even if setup.py leaves them out, so that the audit misses them.
        everything = [*names, *plan.request["default_ops"]]
        plan.declare(prebuilt=plan.choose(everything, everything, everything))
        extensions = [extension for extension in extensions if op_name(extension) in plan.facts["prebuilt"]]
    sources = [Path(source) for extension in extensions for source in extension.sources]
    default = plan.request["default_ops"]
    tree = Path(plan.request["tree"])
    host_only = [
        op_name(extension)
        for extension in extensions
        if not kernel_search.needs_gpu_code(extension, tree, required=op_name(extension) in default)
    ]
    plan.declare(host_only=sorted(host_only), files=len(sources))
    return extensions


def tell_launcher(request: Request, extensions: list[Any]) -> None:
    """The launcher works in the tree's root, which may lie above the project."""
    project, seen_from_root = Path.cwd(), [copy.copy(extension) for extension in extensions]
    for extension in seen_from_root:
        extension.sources = [os.path.relpath(source, request["tree"]) for source in extension.sources]
    os.chdir(request["tree"])
    about = {"precompiled": precompile.choose_sources(seen_from_root, request["may_precompile"])}
    os.chdir(project)
    Path(request["scratch"], launcher.ABOUT_SOURCES).write_text(json.dumps(about), encoding="utf-8")


def stop_if_in_vain(plan: Plan, distribution: Any) -> None:
    """What would otherwise fail only after the last file is compiled."""
    name, extensions = distribution.get_name(), distribution.ext_modules
    if len({re.sub(r"[-_.]+", "-", each).lower() for each in (name, plan.request["distribution"])}) > 1:
        plan.declare(other_name=name)
        sys.exit(f"The project is called {name}.")
    # An extension without sources is built by other means, such as CMake, and may well hold kernels.
    all_for_cpu = all(each.sources and not kernel_search.device_sources(each) for each in extensions)
    if plan.request["needs_gpu_code"] and extensions and all_for_cpu:
        plan.declare(no_gpu_source=True)
        sys.exit("No extension has a source file for the GPU.")


def link_to_each_other(extensions: list[Any]) -> bool:
    """Then they are built one after another, in the project's order."""
    names = {op_name(extension) for extension in extensions}
    for extension in extensions:
        for word in (*extension.libraries, *extension.extra_objects, *extension.extra_link_args):
            stem = re.split(r"[/:]", str(word))[-1].removeprefix("-l").partition(".")[0]
            if {stem, f"lib{stem}"} & (names - {op_name(extension)}):
                return True
    return False


def take_over_setuptools(plan: Plan) -> None:
    from setuptools.command.build_ext import build_ext

    finalize_options = build_ext.finalize_options

    def finalize(command: Any) -> None:
        command.distribution.ext_modules = select_extensions(plan, list(command.distribution.ext_modules or []))
        if hasattr(command, "use_ninja"):  # without ninja, torch goes around the launcher
            command.use_ninja = True
        finalize_options(command)

    def build_one(command: Any, extension: Any) -> None:
        if plan.request["hip"] and isinstance(extension.extra_compile_args, dict):
            extension.extra_compile_args.pop("nvcc_dlink", None)  # HIP has no such step; the launcher sees to it
        # ninja works in a folder of its own, from which a relative path leads elsewhere.
        extension.include_dirs = [
            folder if Path(folder).is_absolute() else os.path.normpath(Path.cwd() / folder)
            for folder in extension.include_dirs
        ]
        own = copy.copy(command)
        # torch writes one build.ninja in each. The object of ../x.cu must stay inside too.
        levels = max((Path(source).parts.count("..") for source in extension.sources), default=0)
        own.build_temp = str(Path(command.build_temp, extension.name, *["_"] * levels))
        own.build_extension(extension)

    def build_all(command: Any) -> None:
        command.check_extensions_list(command.extensions)
        stop_if_in_vain(plan, command.distribution)
        tell_launcher(plan.request, command.extensions)  # by now, setup.py has generated its own headers
        with_kernels = [each.name for each in command.extensions if op_name(each) not in plan.facts["host_only"]]
        plan.declare(gpu_libraries=sorted(map(command.get_ext_filename, with_kernels)))
        # The launcher holds the job budget; this only bounds how many wait for it. Big ones start first.
        workers, queue = plan.request["jobs"] + 2, sorted(command.extensions, key=lambda each: -len(each.sources))
        if link_to_each_other(command.extensions):
            workers, queue = 1, command.extensions
        with ThreadPoolExecutor(workers) as pool:
            builds = [pool.submit(build_one, command, extension) for extension in queue]
            done, waiting = wait(builds, return_when=FIRST_EXCEPTION)
            for build in waiting:
                build.cancel()
            for build in done:
                build.result()

    build_ext.finalize_options = finalize
    build_ext.build_extensions = build_all


def main(request_path: str) -> None:
    request: Request = json.loads(Path(request_path).read_text(encoding="utf-8"))
    plan = Plan(request)
    plan.declare()
    sys.path[:1] = [*request["backend_path"], str(Path.cwd())]
    # Python's own flags tell how this Python happened to be built: -g, -march, search paths.
    host = os.environ["CXX"]
    sysconfig.get_config_vars().update(
        CFLAGS="-O2 -DNDEBUG -fwrapv", LDFLAGS="", LDSHARED=f"{host} -shared", LDCXXSHARED=f"{host} -shared"
    )
    if request["builder"] == "extensions":
        sysconfig.get_config_vars().update(CC=os.environ["APEX_WHEELS_CC"])  # what setuptools takes without torch
        tell_launcher(request, [])
        take_over_setuptools(plan)
    if request["op_selector"]:
        runpy.run_path(request["op_selector"])["select_ops"](plan)
    if plan.facts["style"] == "classic" and "jit" in map(str.lower, request["ops"]):
        plan.refuse("This tree is of the classic style, which has no JIT loader, so it gives no JIT-only wheel.")
    module, _, attribute = request["backend"].partition(":")
    backend = importlib.import_module(module)
    backend = operator.attrgetter(attribute)(backend) if attribute else backend
    if request["only_ask"]:
        hook: Any = getattr(backend, "get_requires_for_build_wheel", lambda _: [])
        plan.declare(asks_for=list(hook(request["config_settings"] or None)))
    else:
        backend.build_wheel(request["output"], request["config_settings"] or None)


if __name__ == "__main__":
    gc.set_threshold(200_000)  # importing torch makes many objects that all stay in use
    main(*sys.argv[1:])
    # Tearing torch down takes half a second and does nothing for us.
    sys.stdout.flush()
    os._exit(0)
