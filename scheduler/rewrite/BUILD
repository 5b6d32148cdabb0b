# Editing a graph, and the passes that make it cheaper without regard to ranks.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//scheduler:__pkg__",
    "//scheduler/fusion:__pkg__",
    "//scheduler/lowering:__pkg__",
    "//scheduler/sharding:__pkg__",
    "//scheduler/training:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "rewrite",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = ["//core/ops"],
    deps = [
        "//core/graph",
        "//scheduler:options",
    ],
)
