load("//tools/bazel:rules.bzl", "test_library")

test_library(
    name = "jobs",
    srcs = ["jobs.cc"],
    hdrs = ["jobs.h"],
    data = ["//test/job/onnx:exports/recipe.onnx"],
    visibility = ["//test:__subpackages__"],
    deps = ["//test/job/api:support"],
)

test_library(
    name = "cases",
    srcs = glob(["*_test.cc"]),
    deps = [
        ":jobs",
        "@env//:gtest_main",
    ],
)

# These reach every kind of collective. All cases would take minutes under a sanitizer.
MIXED = "Modes.Gpt2*/All:Modes.Onnx*/All:Pins.*:Layouts.Weights*"

cc_test(
    name = "mixed_test",
    args = ["--gtest_filter=" + MIXED],
    tags = [
        "asan",
        "tsan",
    ],
    deps = [":cases"],
)

cc_test(
    name = "parallel_test",
    args = ["--gtest_filter=-" + MIXED],
    deps = [":cases"],
)
