load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "data",
    srcs = [
        "batches.cc",
        "column.cc",
        "idx.cc",
        "image_folder.cc",
        "tokens.cc",
    ],
    hdrs = [
        "batches.h",
        "column.h",
        "image_set.h",
    ],
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = [
        "//core:tensor",
        "//job/files",
        "@env//:zlib",
    ],
)
