# What CPU kernels run on: threads, instruction sets and scratch memory.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//kernels/cpu:__pkg__",
    "//kernels/cpu/gemm:__pkg__",
    "//kernels/cpu/ops:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "runtime",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = [
        "//core/base",
        "//kernels/cpu/vector:avx2",
        "//kernels/cpu/vector:avx512",
        "//kernels/cpu/vector:baseline",
    ],
    linkopts = ["-fopenmp"],
    openmp = True,
    deps = [
        "//core/backend",
        "//core/backend:types",
        "//kernels/cpu/vector:loops",
    ],
)
