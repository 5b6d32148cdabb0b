load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "train",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["commands.h"],
    ),
    hdrs = ["commands.h"],
    visibility = ["//job:__pkg__"],
    deps = [
        "//core:tensor",
        "//job:api",
        "//job/data",
        "//job/files",
        "//job/files:job_file",
        "//job/files:scalars",
        "//job/image",
        "//job/onnx",
        "@env//:glog",
    ],
)
