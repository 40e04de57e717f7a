"""What pyproject.toml cannot say: the CPU kernels, and the folders that a wheel takes from outside the package."""

import runpy
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

SHIPPED_FOLDERS = {"ppfleetx.recipes": "configs", "ppfleetx.starter": "projects/custom_module"}
KERNELS = Path("ppfleetx/ops/native")


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        folder = KERNELS if self.editable_mode else self.build_lib / KERNELS
        runpy.run_path(str(KERNELS / "build.py"))["install"](folder, portable=not self.editable_mode)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    cmdclass={"build_py": BuildWithKernels},
    distclass=PlatformDistribution,
    packages=[*find_packages(include=["ppfleetx", "ppfleetx.*"]), *SHIPPED_FOLDERS],
    package_dir=SHIPPED_FOLDERS,
    package_data={
        "ppfleetx": ["py.typed"],
        "ppfleetx.ops.native": ["*.cc", "*.h"],
        "ppfleetx.recipes": ["*/*.yaml"],
        "ppfleetx.starter": ["*.yaml", "*.md"],
    },
    include_package_data=False,
)
