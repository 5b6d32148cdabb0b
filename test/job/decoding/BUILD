load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "samples",
    srcs = ["samples.cc"],
    hdrs = ["samples.h"],
    data = ["expected.safetensors"],
    visibility = ["//test:__subpackages__"],
    deps = ["//job/io"],
)

engine_test(
    name = "decoding_test",
    size = "small",
    srcs = ["decoding_test.cc"],
    tags = ["asan_parts"],
    deps = [
        ":samples",
        "//job/data/image:decoder",
        "@env//:gtest_main",
    ],
)
