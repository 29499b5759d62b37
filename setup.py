"""Builds the C kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

SOURCES = Path("engine/draftwire_engine/kernels/cpu/csrc")


class BuildKernels(build_ext):
    def run(self) -> None:
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError) as error:
            raise SystemExit(
                f"error: draftwire's C kernels did not build: {error}\n"
                "They need gcc or clang, and Python's headers. Install those, and try again:\n"
                "  Debian, Ubuntu: apt install build-essential python3-dev\n"
                "  Fedora, RHEL:   dnf install gcc python3-devel\n"
                "  macOS:          xcode-select --install"
            ) from error


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            "draftwire_engine.kernels.cpu._native",
            sources=sorted(str(path) for path in SOURCES.glob("*.c")),
            depends=sorted(str(path) for path in SOURCES.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            # A compiler left to fuse multiplies could round one loop's body and tail differently.
            # Debug information for the unrolled loops would take a third of the build's time.
            extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden"],
            libraries=["m", "pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
