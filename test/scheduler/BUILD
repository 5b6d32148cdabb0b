load("//tools/bazel:rules.bzl", "engine_test")

cc_library(
    name = "small_graph",
    testonly = True,
    hdrs = ["small_graph.h"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "//scheduler",
        "@env//:gtest",
    ],
)

engine_test(
    name = "scheduler_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    tags = ["asan"],
    deps = [
        ":small_graph",
        "@env//:gtest_main",
    ],
)
