# Turns the calls of a model function into a graph.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

engine_library(
    name = "record",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = [
        "//core/base",
        "//core/ops",
        "//job/nn:headers",
        "//kernels/cpu",
    ],
    deps = [
        "//core/backend",
        "//core/graph",
        "//job:api",
        "//scheduler:options",
    ],
)
