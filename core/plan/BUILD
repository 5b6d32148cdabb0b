# What one rank runs.

load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library")

package(default_visibility = ["//:__subpackages__"])

proto_cc_library(
    name = "plan_proto",
    srcs = ["plan.proto"],
)

engine_library(
    name = "plan",
    srcs = ["plan.cc"],
    hdrs = ["plan.h"],
    deps = [
        ":plan_proto",
        "//core/backend",
        "//core/backend:types",
        "//core/graph",
    ],
)
