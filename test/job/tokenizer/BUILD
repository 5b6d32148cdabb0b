load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "tokenizer_test",
    size = "small",
    srcs = ["tokenizer_test.cc"],
    data = glob(["expected/*"]),
    tags = ["asan_parts"],
    deps = [
        "//job/data/text/tokenizer",
        "//test/job/files:scratch",
        "@env//:gtest_main",
        "@env//:json",
    ],
)

filegroup(
    name = "tokenizers",
    srcs = glob(["expected/*.tokenizer.json"]),
    visibility = ["//test:__subpackages__"],
)
