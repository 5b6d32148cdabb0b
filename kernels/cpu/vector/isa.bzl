"""Compiles the vector code for one instruction set."""

load("//tools/bazel:rules.bzl", "engine_library")

def vector_code(name, lanes, flags, **kwargs):
    """Defines sluice::cpu::<name>::kVectorCode, with vectors of `lanes` floats."""
    engine_library(
        name = name,
        srcs = native.glob(["*.cc", "*.h"], exclude = ["*loops.h"]),
        copts = flags + [
            "-ffp-contract=fast",
            "-fno-math-errno",
            "-fno-trapping-math",
            "-fopenmp-simd",
            "-ftree-vectorize",
            "-fwrapv",  # Integer tensors wrap.
        ],
        local_defines = ["SLUICE_ISA=" + name, "SLUICE_LANES=%d" % lanes],
        precompiled = False,
        deps = [":loops"],
        **kwargs
    )
