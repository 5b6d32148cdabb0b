# The passes that add the backward pass and the optimizer.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//scheduler:__pkg__",
    "//scheduler/sharding:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "training",
    srcs = glob(["*.cc"]),
    hdrs = ["passes.h"],
    implementation_deps = [
        "//core/base",
        "//core/ops",
        "//scheduler/rewrite",
    ],
    deps = [
        "//core/graph",
        "//scheduler:options",
    ],
)
