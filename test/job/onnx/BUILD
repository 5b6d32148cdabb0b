load("//tools/bazel:rules.bzl", "engine_test", "if_cuda", "test_library")

exports_files([
    "exports/operators.onnx",
    "exports/recipe.onnx",
])

test_library(
    name = "model_file",
    srcs = ["model_file.cc"],
    hdrs = ["model_file.h"],
    data = glob(["exports/*"]),
    visibility = ["//test:__subpackages__"],
    deps = [
        "//test/job/api:support",
        "//test/job/files:scratch",
        "@env//:protobuf",
    ],
)

engine_test(
    name = "onnx_test",
    srcs = glob(["*_test.cc"]),
    data = if_cuda(["//job/cuda:libsluice_cuda.so"]),
    tags = ["asan_parts"],
    deps = [
        ":model_file",
        "//tools/cli/commands",
        "@env//:gtest_main",
    ],
)
