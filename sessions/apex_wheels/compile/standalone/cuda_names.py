"""Write headers that give CUDA's names and includes the meaning that a torch's hipify does: TORCH_FOLDER FOLDER."""

import importlib
import re
import sys
import types
from pathlib import Path

NAMES = "cuda_names.h"
# hipify also swaps namespaces. As a macro, `cuda` would break those that stay, so these lead from one to the other.
_NAMESPACES = """\
#ifdef __cplusplus
namespace c10 { namespace hip {} namespace cuda { using namespace hip; } }
namespace at { namespace cuda { using namespace c10::hip; } }
namespace hipcub {}
namespace cub = hipcub;
#endif
"""
# A macro reaches torch's own headers too. They ask about these with #ifdef, or define them themselves.
_LEFT_ALONE = re.compile(r"__\w+|USE_\w+|CUDA_VERSION|TORCH_CUDA_\w+_API|getStreamFrom\w+")
_HEADER = re.compile(r'(?:include )?[<"]?([\w/]+\.(?:h|hpp|cuh))>?')


def main(torch_folder: Path, folder: Path) -> None:
    # Empty parent packages spare the seconds that importing torch takes.
    for name, path in (("torch", torch_folder), ("torch.utils", torch_folder / "utils")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    table: dict[str, str] = getattr(importlib.import_module("torch.utils.hipify.hipify_python"), "PYTORCH_MAP", {})

    include, headers, macros = torch_folder / "include", {}, {}
    for pattern in ("ATen/**/hip/**/*.*h", "c10/hip/**/*.*h", "THH/*.*h"):
        for name in (path.relative_to(include).as_posix() for path in include.glob(pattern)):
            headers[name.replace("hip", "cuda").replace("HIP", "CUDA").replace("THH", "THC")] = name
    for cuda, hip in table.items():
        cuda_header, hip_header = _HEADER.fullmatch(cuda), _HEADER.fullmatch(hip)
        if cuda_header and hip_header:
            headers[cuda_header[1]] = hip_header[1]
        elif re.fullmatch(r"\w+", cuda) and not _LEFT_ALONE.fullmatch(cuda):
            macros[cuda] = hip
        elif re.fullmatch(r"cuda::\w*CUDA\w+", cuda):
            macros.setdefault(cuda.rpartition(":")[2], hip.rpartition(":")[2])

    files = {old: f"#include <{new}>\n" for old, new in headers.items() if old != new}
    files[NAMES] = "".join(f"#define {cuda} {hip}\n" for cuda, hip in macros.items() if cuda != hip) + _NAMESPACES
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"#pragma GCC system_header\n{text}", encoding="utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
