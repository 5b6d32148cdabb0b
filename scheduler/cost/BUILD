# What a plan will cost in time and memory.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//scheduler:__pkg__",
    "//scheduler/sharding:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "cost",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = ["//core/ops"],
    deps = [
        "//core/backend",
        "//core/backend:types",
        "//core/graph",
        "//core/plan",
    ],
)
