load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "losses_test",
    srcs = [
        "heads_test.cc",
        "losses_test.cc",
    ],
    tags = ["asan"],
    deps = [
        "//test/job/api:support",
        "//test/job/parallel:jobs",
        "@env//:gtest_main",
    ],
)
