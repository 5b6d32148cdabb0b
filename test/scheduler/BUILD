cc_library(
    name = "small_graph",
    testonly = True,
    hdrs = ["small_graph.h"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "//scheduler",
        "@env//:gtest",
    ],
)

cc_test(
    name = "scheduler_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    tags = ["asan"],
    deps = [
        ":small_graph",
        "@env//:gtest_main",
    ],
)
