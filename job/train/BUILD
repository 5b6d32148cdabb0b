load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "train",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    visibility = ["//job:__pkg__"],
    deps = [
        "//core:tensor",
        "//job:api",
        "//job/cuda:loader",
        "//job/data",
        "//job/files",
        "//job/files:job_file",
        "//job/files:scalars",
        "//job/image",
        "//job/observe",
        "//job/onnx",
        "//kernels/cpu",
        "@env//:glog",
        "@env//:json",
    ],
)
