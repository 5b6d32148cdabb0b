load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "checkpoint_test",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    data = glob(["version1/**"]),
    tags = [
        "asan",
        "tsan",
    ],
    deps = [
        "//test/comm:child_process",
        "//test/job/files:scratch",
        "//test/job/parallel:jobs",
        "@env//:gtest_main",
    ],
)
