# Compiles a job's plans, which share their variables.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/checkpoint:__pkg__",
    "//job/planner:__pkg__",
    "//job/runner:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "compile",
    srcs = glob(["*.cc"]),
    hdrs = ["job_compiler.h"],
    implementation_deps = [
        "//core/base",
        "//core/ops",
        "//job/io",
        "//scheduler",
    ],
    deps = [
        "//core/graph",
        "//core/plan",
        "//job/checkpoint:manifest",
        "//job/record",
    ],
)
