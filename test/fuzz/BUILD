load("//tools/bazel:rules.bzl", "engine_test")

# What --config=asan links into every program, for the parsers' calls that only fuzz_test listens to.
cc_library(
    name = "no_coverage",
    srcs = ["no_coverage.cc"],
    visibility = ["//visibility:public"],
    alwayslink = True,
)

# Also the program that tools/fuzz runs.
engine_test(
    name = "fuzz_test",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["no_coverage.cc"],
    ),
    data = [
        "//examples:fashion_mnist.yaml",
        "//test/job/decoding:samples",
        "//test/job/onnx:exports/operators.onnx",
        "//test/job/text:expected/tokenizer.json",
    ],
    linkopts = ["-Wl,--export-dynamic-symbol=__sanitizer_cov_trace_pc"],
    tags = ["asan_parts"],
    deps = [
        "//:sluice",
        "//test/job/files:scratch",
        "//test/job/sources:tar_bytes",
        "@env//:glog",
        "@env//:gtest",
        "@env//:protobuf",
        "@env//:zlib",
    ],
)
