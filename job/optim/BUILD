# Turns an optimizer's rule into nodes of a training step.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/runner:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "optim",
    srcs = ["rule_recorder.cc"],
    hdrs = ["rule_recorder.h"],
    implementation_deps = [
        "//core/base",
        "//core/ops",
        "//job/record",
    ],
    deps = [
        "//job:api",
        "//scheduler:options",
    ],
)
