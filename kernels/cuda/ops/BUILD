# The ops that our own and generated kernels run.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//kernels/cuda:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "ops",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["elementwise_source.h"],
    ),
    hdrs = ["elementwise_source.h"],
    implementation_deps = [
        "//kernels/cuda/libraries",
        "//kernels/cuda/runtime",
    ],
    deps = ["//kernels/cuda:engine_headers"],
)
