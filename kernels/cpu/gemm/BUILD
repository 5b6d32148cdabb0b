# Matrix products and convolutions on the CPU.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//kernels/cpu:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = [
    "conv_shape.h",
    "onednn.h",
    "packing.h",
]

engine_library(
    name = "gemm",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "//core/base",
        "//core/ops",
        "//kernels/shared",
        "@env//:onednn",
    ],
    linkopts = ["-fopenmp"],
    openmp = True,
    deps = [
        "//kernels/cpu/runtime",
        "//kernels/cpu/vector:loops",
    ],
)
