load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "folder_run",
    srcs = ["folder_run.cc"],
    hdrs = ["folder_run.h"],
    data = glob(["folders/**"]),
    visibility = ["//test:__subpackages__"],
    deps = ["//test/job/recipes:recipe"],
)

engine_test(
    name = "language_test",
    srcs = glob(["*_test.cc"]),
    tags = ["asan"],
    deps = [
        ":folder_run",
        "@env//:gtest_main",
    ],
)
