load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "pictures",
    srcs = ["pictures.cc"],
    hdrs = ["pictures.h"],
    visibility = ["//test:__subpackages__"],
    deps = ["//test/job/files:scratch"],
)

engine_test(
    name = "photos_test",
    srcs = ["photo_job.h"] + glob(["*_test.cc"]),
    data = ["expected.safetensors"],
    tags = [
        "asan",
        "tsan",
    ],
    deps = [
        ":pictures",
        "//test/job/api:support",
        "//test/job/files:scratch",
        "//test/job/sources:tar_bytes",
        "//tools/cli/commands",
        "@env//:gtest_main",
        "@env//:json",
        "@env//:protobuf",
    ],
)
