load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "planner_test",
    srcs = glob(["*_test.cc"]),
    deps = [
        "//test/job/api:support",
        "@env//:gtest_main",
    ],
)
