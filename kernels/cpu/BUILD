# The CPU back end.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

engine_library(
    name = "cpu",
    srcs = ["device.cc"],
    hdrs = ["device.h"],
    implementation_deps = [
        "//core/base",
        "//core/graph",
        "//kernels/cpu/gemm",
        "//kernels/cpu/ops",
    ],
    linkopts = ["-fopenmp"],
    openmp = True,
    deps = [
        "//core/backend",
        "//kernels/cpu/runtime",
    ],
)
