load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library")

proto_cc_library(
    name = "event_proto",
    srcs = ["event.proto"],
)

# What shows the inside of a run or a plan to other programs: TensorBoard, and a browser.
engine_library(
    name = "observe",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//job:__subpackages__"],
    deps = [
        ":event_proto",
        "//job:api",
        "//job/files",
        "//scheduler",
        "@env//:json",
        "@env//:protobuf",
    ],
)
