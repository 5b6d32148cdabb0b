# Sums in the order of the ranks, for a communicator whose own have another.

load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "ordered",
    srcs = ["ordered_sums.cc"],
    hdrs = ["ordered_sums.h"],
    implementation_deps = [
        "//core/base",
        "//core/ops",
    ],
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = ["//core/backend"],
)
