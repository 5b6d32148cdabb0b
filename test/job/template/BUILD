load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "template_test",
    size = "small",
    srcs = ["template_test.cc"],
    data = ["expected.jsonl"],
    tags = ["asan_parts"],
    deps = [
        "//job:api",
        "//job/data/text/template",
        "//test/job/files:scratch",
        "@env//:gtest_main",
    ],
)
