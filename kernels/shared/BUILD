# The arithmetic and indexing that the back ends share.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//kernels/cpu/gemm:__pkg__",
    "//kernels/cpu/ops:__pkg__",
    "//kernels/cpu/vector:__pkg__",
    "//kernels/cuda:__pkg__",
    "//kernels/cuda/device:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "shared",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    deps = [
        "//core:tensor",
        "//core/backend",
        "//core/backend:types",
        "//core/base",
        "//core/ops",
    ],
)
