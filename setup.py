"""Builds the C kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("engine/draftwire_engine/kernels/cpu/csrc")

setup(
    ext_modules=[
        Extension(
            "draftwire_engine.kernels.cpu._native",
            sources=sorted(str(path) for path in SOURCES.glob("*.c")),
            depends=sorted(str(path) for path in SOURCES.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            # A compiler left to fuse multiplies could round one loop's body and tail differently.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fvisibility=hidden"],
            libraries=["m", "pthread"],
            py_limited_api=True,
            # Without a compiler the install succeeds, and the engine warns and runs on torch.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
