cc_test(
    name = "parallel_test",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    data = ["//test/job/onnx:exports/recipe.onnx"],
    tags = [
        "asan",
        "tsan",
    ],
    deps = [
        "//test/job/api:support",
        "@env//:gtest_main",
    ],
)
