# Graph in, checked plan out.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//scheduler:__subpackages__",
    "//test:__subpackages__",
])

engine_library(
    name = "options",
    hdrs = ["options.h"],
    deps = [
        "//core:tensor",
        "//core/backend",
        "//core/backend:types",
        "//core/base",
        "//core/graph",
    ],
)

engine_library(
    name = "scheduler",
    srcs = ["compiler.cc"],
    hdrs = ["compiler.h"],
    implementation_deps = ["//core/base"],
    deps = [
        ":options",
        "//core/graph",
        "//core/ops",
        "//core/plan",
        "//scheduler/check",
        "//scheduler/cost",
        "//scheduler/fusion",
        "//scheduler/lowering",
        "//scheduler/rewrite",
        "//scheduler/sharding",
        "//scheduler/training",
    ],
)
