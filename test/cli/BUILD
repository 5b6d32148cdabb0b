load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "cli_fixture",
    srcs = ["cli_fixture.cc"],
    hdrs = ["cli_fixture.h"],
    data = ["//tools/cli:sluice"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "//job/io",
        "//test/comm:child_process",
        "//test/job/files:scratch",
        "@env//:json",
    ],
)

engine_test(
    name = "cli_test",
    size = "medium",
    srcs = glob(["*_test.cc"]),
    data = [
        "//:manual",
        "//examples:diffusion",
        "//examples:gan",
        "//examples:resnet50.yaml",
        "//examples:train_mlp",
    ] + glob(["saved_run/**"]),
    deps = [
        ":cli_fixture",
        "//test/actor:trace_check",
        "//tools/cli:arguments",
        "@env//:gtest_main",
    ],
)

sh_test(
    name = "chaos_test",
    size = "medium",
    srcs = ["//tools/chaos:chaos.py"],
    args = [
        "--sluice=$(rootpath //tools/cli:sluice)",
        "--rounds=4",
    ],
    data = ["//tools/cli:sluice"],
)
