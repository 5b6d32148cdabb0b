cc_test(
    name = "actor_test",
    size = "small",
    srcs = ["executor_test.cc"],
    tags = ["tsan"],
    deps = [
        "//actor",
        "//comm",
        "//test/scheduler:small_graph",
        "@env//:gtest_main",
    ],
)
