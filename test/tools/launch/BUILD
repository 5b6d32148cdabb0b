cc_test(
    name = "launcher_test",
    size = "small",
    srcs = ["launcher_test.cc"],
    deps = [
        "//comm",
        "//test/comm:child_process",
        "//tools/launch",
        "@env//:gtest",
    ],
)
