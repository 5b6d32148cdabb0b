cc_library(
    name = "jobs",
    testonly = True,
    srcs = ["jobs.cc"],
    hdrs = ["jobs.h"],
    data = ["//test/job/onnx:exports/recipe.onnx"],
    visibility = ["//test:__subpackages__"],
    deps = ["//test/job/api:support"],
)

cc_test(
    name = "parallel_test",
    srcs = glob(["*_test.cc"]),
    tags = [
        "asan",
        "tsan",
    ],
    deps = [
        ":jobs",
        "@env//:gtest_main",
    ],
)
