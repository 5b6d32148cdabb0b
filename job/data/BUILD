# Data in files: rows, folders and shards.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/data/sources:__pkg__",
    "//job/data/text/corpus:__pkg__",
    "//job/setup:__pkg__",
    "//job/train:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = [
    "batches.h",
    "braces.h",
    "changes.h",
    "column.h",
    "image_names.h",
    "image_set.h",
    "paths.h",
    "thread_team.h",
]

engine_library(
    name = "data",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "//core/base",
        "@env//:zlib",
    ],
    deps = [
        "//core:tensor",
        "//job/io",
    ],
)
