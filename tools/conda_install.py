"""Installs programs from conda-forge into a folder of their own: python -m tools.conda_install FOLDER PACKAGE..."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(folder, *packages):
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
    os._exit(0)  # One of rattler's threads may still call into Python, which crashes if Python is shutting down.
