load("//tools/bazel:rules.bzl", "engine_test")

exports_files(
    ["expected/tokenizer.json"],
    visibility = ["//test:__subpackages__"],
)

engine_test(
    name = "text_test",
    size = "small",
    srcs = glob(["*.cc"]),
    data = glob(["expected/*"]) + ["//test/job/tokenizer:tokenizers"],
    tags = ["asan_parts"],
    deps = [
        "//job/data/sources",
        "//job/data/text/tokenizer",
        "//job/nn:headers",
        "//test/job/files:scratch",
        "@env//:gtest_main",
        "@env//:json",
    ],
)
