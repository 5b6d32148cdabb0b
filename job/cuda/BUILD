load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "loader",
    srcs = ["loader.cc"],
    hdrs = ["loader.h"],
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = ["//core:backend"],
)
