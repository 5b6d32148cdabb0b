# Reads ONNX models, adds them to a graph, and writes them again.

load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/setup:__pkg__",
    "//test:__subpackages__",
])

proto_cc_library(
    name = "onnx_proto",
    srcs = ["onnx.proto"],
)

PUBLIC = [
    "graph_hash.h",
    "model.h",
]

engine_library(
    name = "onnx",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "//core/backend:types",
        "//core/base",
        "//core/graph",
        "//core/ops",
        "//job/io",
        "//job/nn:headers",
        "//job/record",
        "@env//:json",
        "@env//:protobuf",
    ],
    deps = [
        ":onnx_proto",
        "//core:tensor",
        "//job:api",
    ],
)
