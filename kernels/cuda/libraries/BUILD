# The ops that cuDNN and cuBLASLt run.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//kernels/cuda:__pkg__",
    "//kernels/cuda/ops:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = [
    "attention_places.h",
    "fused_attention.h",
]

engine_library(
    name = "libraries",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "@cuda//:headers",
        "@env//:glog",
    ],
    deps = [
        "//kernels/cuda:engine_headers",
        "//kernels/cuda/runtime",
    ],
)
