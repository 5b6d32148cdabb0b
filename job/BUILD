load("//tools/bazel:rules.bzl", "engine_library")

# The C++ API.
engine_library(
    name = "api",
    srcs = glob([
        "*.cc",
        "checkpoint/*.cc",
        "models/*.cc",
        "nn/*.cc",
        "planner/*.cc",
    ]),
    hdrs = glob(
        [
            "*.h",
            "checkpoint/*.h",
            "models/*.h",
            "nn/*.h",
            "planner/*.h",
        ],
        exclude = ["sluice.h"],
    ),
    implementation_deps = ["@env//:dlpack"],
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = [
        "//actor",
        "//comm",
        "//core",
        "//core:cache_folder",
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
        "//job/files:json_schema",
        "//job/onnx",
        "//job/train",
    ],
)
