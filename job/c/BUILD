# The C API, over jobs whose caller brings the data.

load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "c",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    implementation_deps = [
        "//core/base",
        "//job/ranks",
        "//job/record",
        "//job/setup",
        "@env//:json",
    ],
    openmp = True,
    visibility = ["//job:__pkg__"],
    deps = ["//job:c_api"],
)
