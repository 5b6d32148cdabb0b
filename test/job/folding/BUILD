load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "folding_test",
    srcs = glob(["*_test.cc"]),
    data = ["expected.safetensors"],
    tags = ["asan"],
    deps = [
        "//test/job/api:support",
        "@env//:gtest_main",
    ],
)
