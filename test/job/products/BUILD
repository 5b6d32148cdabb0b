load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "products_test",
    srcs = ["products_test.cc"],
    tags = ["asan"],
    deps = [
        "//test/job/api:support",
        "@env//:gtest_main",
    ],
)
