load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "recipe",
    srcs = [
        "convnext.cc",
        "layers.cc",
        "recipe.cc",
    ],
    hdrs = [
        "convnext.h",
        "recipe.h",
    ],
    data = glob(["files/*"]),
    visibility = ["//test:__subpackages__"],
    deps = [
        "//test/job/api:support",
        "//test/job/files:scratch",
        "//tools/cli/commands",
        "@env//:json",
    ],
)

engine_test(
    name = "recipes_test",
    srcs = glob(["*_test.cc"]),
    data = ["//test/job/onnx:exports/recipe.onnx"],
    tags = ["asan"],
    deps = [
        ":recipe",
        "//test/job/photos:pictures",
        "@env//:gtest_main",
        "@env//:png",
    ],
)
