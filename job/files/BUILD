# The public headers for weights and pictures in files. Their code is in //job/io and //job/data/image.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/data/image:__pkg__",
    "//job/io:__pkg__",
    "//job/setup:__pkg__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

engine_library(
    name = "files",
    hdrs = [
        "image_sheet.h",
        "safetensors.h",
    ],
    deps = ["//core:tensor"],
)
