cc_test(
    name = "cli_test",
    size = "medium",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    data = [
        "//examples:resnet50.yaml",
        "//examples:train_mlp",
        "//tools/cli:sluice",
    ],
    deps = [
        "//job/files",
        "//test/comm:child_process",
        "//test/job/files:scratch",
        "@env//:gtest_main",
        "@env//:json",
    ],
)
