load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "scratch",
    srcs = ["scratch.cc"],
    hdrs = ["scratch.h"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "@env//:absl",
        "@env//:gtest",
    ],
)

engine_test(
    name = "files_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    data = [
        "//:manual",
        "//examples:jobs",
    ],
    tags = ["asan_parts"],
    deps = [
        ":scratch",
        "//job/config",
        "//job/config:json_schema",
        "//job/config:scalars",
        "//job/data",
        "//job/io",
        "@env//:gtest_main",
        "@env//:json",
        "@env//:zlib",
    ],
)
