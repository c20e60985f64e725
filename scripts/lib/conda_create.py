"""Usage: conda_create.py PREFIX SPEC...

Installs conda-forge packages in PREFIX, on a machine that has no conda program.
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def create(prefix: str, *specs: str) -> None:
    packages = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(packages, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(*sys.argv[1:]))
