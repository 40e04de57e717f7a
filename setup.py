"""What pyproject.toml cannot say: the folders that a wheel takes from outside the package."""

from setuptools import find_packages, setup

SHIPPED_FOLDERS = {"ppfleetx.recipes": "configs", "ppfleetx.starter": "projects/custom_module"}

setup(
    packages=[*find_packages(include=["ppfleetx", "ppfleetx.*"]), *SHIPPED_FOLDERS],
    package_dir=SHIPPED_FOLDERS,
    package_data={
        "ppfleetx": ["py.typed"],
        "ppfleetx.ops.native": ["*.cc", "*.cpp", "*.h"],
        "ppfleetx.recipes": ["*/*.yaml"],
        "ppfleetx.starter": ["*.yaml", "*.md"],
    },
    include_package_data=False,
)
