load("//tools/bazel:rules.bzl", "engine_test", "if_cuda")

exports_files([
    "exports/operators.onnx",
    "exports/recipe.onnx",
])

engine_test(
    name = "onnx_test",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    data = glob(["exports/*"]) + if_cuda(["//job/cuda:libsluice_cuda.so"]),
    tags = ["asan_parts"],
    deps = [
        "//test/job/api:support",
        "//test/job/files:scratch",
        "//tools/cli/commands",
        "@env//:gtest_main",
        "@env//:protobuf",
    ],
)
