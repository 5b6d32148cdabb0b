# Grouped products on tensor cores, through CUTLASS.

load("//tools/bazel:rules.bzl", "cuda_library")

package(default_visibility = [
    "//job/cuda:__pkg__",
    "//kernels/cuda:__subpackages__",
    "//test:__subpackages__",
])

# It includes nothing of the engine, since the kernels take minutes to compile.
cc_library(
    name = "interface",
    hdrs = [
        "grouped_gemm.h",
        "problems.h",
    ],
)

cuda_library(
    name = "cutlass",
    srcs = ["grouped_gemm.cu"],
    deps = [
        ":interface",
        "@cuda_headers//:cutlass",
    ],
)
