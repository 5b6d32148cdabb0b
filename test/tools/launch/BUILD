cc_test(
    name = "launcher_test",
    size = "medium",
    srcs = [
        "jobs_test.cc",
        "launcher_test.cc",
        "rank_environment_test.cc",
        "variables.h",
    ],
    deps = [
        "//comm",
        "//test/cli:cli_fixture",
        "//test/comm:child_process",
        "//test/job/files:scratch",
        "//tools/launch",
        "@env//:gtest",
    ],
)
