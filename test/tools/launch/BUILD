load("//tools/bazel:rules.bzl", "engine_test")

cc_library(
    name = "variables",
    testonly = True,
    hdrs = ["variables.h"],
    visibility = ["//test:__subpackages__"],
)

engine_test(
    name = "launcher_test",
    size = "medium",
    srcs = [
        "jobs_test.cc",
        "launcher_test.cc",
        "rank_environment_test.cc",
    ],
    deps = [
        ":variables",
        "//comm/cpu",
        "//test/cli:cli_fixture",
        "//test/comm:child_process",
        "//test/job/files:scratch",
        "//tools/launch",
        "@env//:gtest",
    ],
)
