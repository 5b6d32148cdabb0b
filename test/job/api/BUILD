load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "support",
    srcs = ["support.cc"],
    hdrs = ["support.h"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "//:sluice",
        "@env//:gtest",
    ],
)

engine_test(
    name = "api_test",
    size = "large",  # Under a sanitizer, the random models take minutes.
    srcs = glob(["*_test.cc"]),
    tags = [
        "asan",
        "tsan",
    ],
    deps = [
        ":support",
        "//test/job/files:scratch",
        "//tools/cli/commands",
        "@env//:dlpack",
        "@env//:gtest_main",
    ],
)
