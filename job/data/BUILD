load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "data",
    srcs = [
        "batches.cc",
        "braces.cc",
        "changes.cc",
        "column.cc",
        "idx.cc",
        "image_folder.cc",
        "image_names.cc",
        "image_names.h",
        "tar_reader.cc",
        "tar_reader.h",
        "thread_team.cc",
        "tokens.cc",
        "webdataset.cc",
    ],
    hdrs = [
        "batches.h",
        "braces.h",
        "changes.h",
        "column.h",
        "image_set.h",
        "thread_team.h",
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
