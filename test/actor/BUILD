cc_library(
    name = "trace_check",
    testonly = True,
    srcs = ["trace_check.cc"],
    hdrs = ["trace_check.h"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "@env//:gtest",
        "@env//:json",
    ],
)

cc_test(
    name = "actor_test",
    size = "small",
    srcs = ["executor_test.cc"],
    tags = ["tsan"],
    deps = [
        ":trace_check",
        "//actor",
        "//comm",
        "//test/scheduler:small_graph",
        "@env//:gtest_main",
    ],
)
