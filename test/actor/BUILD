load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "trace_check",
    srcs = ["trace_check.cc"],
    hdrs = ["trace_check.h"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "@env//:gtest",
        "@env//:json",
    ],
)

engine_test(
    name = "actor_test",
    size = "small",
    srcs = ["executor_test.cc"],
    tags = ["tsan_parts"],
    deps = [
        ":trace_check",
        "//actor",
        "//comm/cpu",
        "//test/scheduler:small_graph",
        "@env//:gtest_main",
    ],
)
