load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library")

proto_cc_library(
    name = "onnx_proto",
    srcs = ["onnx.proto"],
)

engine_library(
    name = "onnx",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "graph_hash.h",
            "model.h",
        ],
    ),
    hdrs = [
        "graph_hash.h",
        "model.h",
    ],
    visibility = ["//job:__subpackages__"],
    deps = [
        ":onnx_proto",
        "//job:api",
    ],
)
