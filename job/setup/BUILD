# Turns a job file into calls of the C++ API.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/c:__pkg__",
    "//job/generate:__pkg__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

engine_library(
    name = "setup",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    implementation_deps = [
        "//core/base",
        "//job/checkpoint",
        "//job/config:scalars",
        "//job/data/text/corpus",
        "//job/files",
        "//job/models",
        "//job/nn:headers",
        "//job/planner",
        "//job/ranks",
        "//job/record",
        "//job/runner",
    ],
    deps = [
        "//job:api",
        "//job/config",
        "//job/config:job_proto",
        "//job/data/sources",
        "//job/io",
        "//job/nn",
        "//job/onnx",
        "//job/train",
        "//scheduler:options",
        "@env//:json",
    ],
)
