# Layers and losses.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/data/sources:__pkg__",
    "//job/generate:__pkg__",
    "//job/models:__pkg__",
    "//job/onnx:__pkg__",
    "//job/record:__pkg__",
    "//job/runner:__pkg__",
    "//job/setup:__pkg__",
    "//job/train:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "headers",
    hdrs = [
        "figures.h",
        "losses.h",
    ],
    deps = ["//job:api"],
)

engine_library(
    name = "nn",
    srcs = [
        "experts.cc",
        "layers.cc",
        "losses.cc",
        "recurrent.cc",
        "sampling.cc",
        "sequences.cc",
        "transformer.cc",
    ],
    hdrs = [
        "adapter.h",
        "experts.h",
        "layers.h",
        "recurrent.h",
        "sampling.h",
        "sequences.h",
        "swiglu.h",
        "transformer.h",
    ],
    implementation_deps = [
        ":headers",
        "//core/ops",
        "//job/record",
    ],
    deps = [
        "//core:tensor",
        "//job:api",
    ],
)
