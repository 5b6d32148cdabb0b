load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "transformers_test",
    srcs = glob(["*_test.cc"]),
    tags = ["asan"],
    deps = [
        "//test/job/api:support",
        "//test/job/files:scratch",
        "//tools/cli/commands",
        "@env//:gtest_main",
    ],
)
