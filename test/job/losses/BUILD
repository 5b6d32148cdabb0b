load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "losses_test",
    srcs = ["losses_test.cc"],
    tags = ["asan"],
    deps = [
        "//test/job/api:support",
        "@env//:gtest_main",
    ],
)
