load("//tools/bazel:rules.bzl", "engine_test")

engine_test(
    name = "manual_test",
    srcs = ["manual_test.cc"],
    data = ["//test/job/onnx:exports/recipe.onnx"],
    deps = [
        "//test/job/api:support",
        "//test/job/language:folder_run",
        "@env//:gtest_main",
    ],
)
