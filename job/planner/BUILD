# Chooses a job's layout, and explains it.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/observe:__pkg__",
    "//job/runner:__pkg__",
    "//job/setup:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "planner",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = [
        "//comm/control",
        "//core/backend:types",
        "//core/base",
        "//core/ops",
        "//job/io",
        "//kernels/cpu",
        "//scheduler/check",
        "//scheduler/rewrite",
        "//scheduler/sharding",
    ],
    deps = [
        "//core/backend",
        "//core/graph",
        "//job:api",
        "//job/compile",
        "//job/ranks",
        "//job/record",
        "//scheduler/cost",
    ],
)
