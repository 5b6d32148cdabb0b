cc_library(
    name = "support",
    testonly = True,
    srcs = ["support.cc"],
    hdrs = ["support.h"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "//:sluice",
        "@env//:gtest",
    ],
)

cc_test(
    name = "api_test",
    size = "large",  # Under a sanitizer, the random models take minutes.
    srcs = glob(["*_test.cc"]),
    tags = [
        "asan",
        "tsan",
    ],
    deps = [
        ":support",
        "@env//:dlpack",
        "@env//:gtest_main",
    ],
)
