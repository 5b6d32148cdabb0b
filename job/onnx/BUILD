load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "onnx",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        allow_empty = True,
        exclude = ["model.h"],
    ),
    hdrs = ["model.h"],
    visibility = ["//job:__subpackages__"],
    deps = ["//job:api"],
)
