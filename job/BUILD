load("//tools/bazel:rules.bzl", "engine_library")

# The C++ API.
engine_library(
    name = "api",
    srcs = glob([
        "*.cc",
        "models/*.cc",
        "nn/*.cc",
    ]),
    hdrs = glob(
        [
            "*.h",
            "models/*.h",
            "nn/*.h",
        ],
        exclude = ["sluice.h"],
    ),
    visibility = ["//job:__subpackages__"],
    deps = [
        "//actor",
        "//comm",
        "//core",
        "//job/cuda:loader",
        "//job/files",
        "//kernels/cpu",
        "//kernels/cuda:target",
        "//scheduler",
    ],
)

engine_library(
    name = "job",
    hdrs = ["sluice.h"],
    visibility = ["//:__pkg__"],
    deps = [
        ":api",
        "//job/onnx",
        "//job/train",
    ],
)
