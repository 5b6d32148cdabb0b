# Our own kernels.

load("//tools/bazel:rules.bzl", "cuda_library", "engine_library")

package(default_visibility = [
    "//job/cuda:__pkg__",
    "//kernels/cuda:__subpackages__",
    "//test:__subpackages__",
])

engine_library(
    name = "geometry",
    hdrs = ["geometry.h"],
)

# The simulated GPU compiles these for the CPU.
cc_library(
    name = "sources",
    textual_hdrs = glob(
        [
            "*.cuh",
            "*.h",
            "*.cu",
        ],
        exclude = ["geometry.h"],
    ),
    deps = [
        "//kernels/cuda:engine_headers",
        "//kernels/cuda/cutlass:interface",
    ],
)

cuda_library(
    name = "device",
    srcs = ["kernels.cu"],
    deps = [":sources"],
)
