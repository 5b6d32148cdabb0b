load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "transforms_test",
    size = "small",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    data = ["expected.safetensors"],
    tags = ["asan_parts"],
    deps = [
        "//job/data/image",
        "//job/io",
        "@env//:gtest_main",
    ],
)
