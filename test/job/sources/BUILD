load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "tar_bytes",
    srcs = ["tar_bytes.cc"],
    hdrs = ["tar_bytes.h"],
    visibility = ["//test:__subpackages__"],
    deps = ["@env//:absl"],
)

engine_test(
    name = "sources_test",
    size = "small",
    srcs = ["contents.h"] + glob(["*_test.cc"]),
    tags = ["asan_parts"],
    deps = [
        ":tar_bytes",
        "//job/data",
        "//test/job/files:scratch",
        "@env//:gtest_main",
    ],
)
