load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "finetuning_test",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    data = glob(["folders/*/*"]),
    tags = ["asan"],
    deps = [
        "//test/job/api:support",
        "//test/job/files:scratch",
        "//tools/cli/commands",
        "@env//:gtest_main",
    ],
)
