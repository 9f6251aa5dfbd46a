"""Builds the C kernels. They are optional: without a compiler the install still succeeds."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "engine._ops.cpu._kernels",
    sources=sorted(glob("engine/_ops/cpu/native/*.c")),
    depends=sorted(glob("engine/_ops/cpu/native/*.h")),
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g0",
        "-ffp-contract=fast",
        "-pthread",
        "-fvisibility=hidden",
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
