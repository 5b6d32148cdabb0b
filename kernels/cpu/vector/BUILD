# The CPU's inner loops, compiled for each instruction set.

load("//tools/bazel:rules.bzl", "engine_library")
load(":isa.bzl", "vector_code")

package(default_visibility = ["//kernels/cpu:__subpackages__"])

engine_library(
    name = "loops",
    hdrs = glob(["*loops.h"]),
    deps = [
        "//core/backend",
        "//kernels/shared",
    ],
)

AVX2 = [
    "-mavx2",
    "-mf16c",
    "-mfma",
]

vector_code(
    name = "baseline",
    flags = [],
    lanes = 4,
)

vector_code(
    name = "avx2",
    flags = AVX2,
    lanes = 8,
)

vector_code(
    name = "avx512",
    flags = AVX2 + [
        "-mavx512bw",
        "-mavx512dq",
        "-mavx512f",
        "-mavx512vl",
        "-mprefer-vector-width=512",
    ],
    lanes = 16,
)

# AVX-512's vector width and blocking, which any x86-64 machine can test.
vector_code(
    name = "sixteen_lanes",
    testonly = True,
    flags = [
        "-O1",
        "-Wno-psabi",
    ],
    lanes = 16,
    visibility = ["//test/kernels:__pkg__"],
)
