"""Sizes for which a kernel may have a path of its own: those of well-known models, and some that nobody can foresee."""

import random

# Of GPT-2 and GPT-3, BERT, ViT, T5, Llama, Mistral, Qwen, Gemma, Falcon, PaLM and others, and of their heads.
HIDDEN = (
    *(64, 80, 96, 128, 192, 256, 384, 512, 576, 768, 896, 960, 1024, 1152, 1280, 1408, 1536, 1600, 1664, 2048, 2304),
    *(2560, 2880, 3072, 3200, 3584, 4096, 4544, 4608, 5120, 5376, 6144, 6656, 7168, 8192, 12288, 14336, 16384, 18432),
)
FEED_FORWARD = (3072, 5632, 11008, 13824, 14336, 18944, 22016, 28672)
VOCABULARIES = (30522, 32000, 50257, 50304, 128256, 151936)
TOKENS = (197, 512, 577, 1024, 2048, 4096, 8192, 16384)
HEADS = ((12, 64), (16, 96), (32, 80), (32, 128), (40, 128), (8, 256), (71, 64), (1, 128))  # how many, and how wide


def drawn(seed: str, count: int, lowest: int, highest: int, multiple: int = 1) -> list[int]:
    """As many small sizes as large ones. Every other one is rounded to a multiple of 8, as real sizes are."""
    generator = random.Random(f"{seed} {count} {lowest} {highest}")
    found = []
    for index in range(count):
        size = round(lowest * (highest / lowest) ** generator.random())
        step = max(multiple, 8) if index % 2 and size >= lowest + 8 else multiple
        found.append(size // step * step)
    return found
