# Chat templates: an interpreter for a part of Jinja, and its values, which JSON is read into.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

PUBLIC = [
    "characters.h",
    "chat_format.h",
    "object.h",
    "template.h",
]

engine_library(
    name = "template",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "//job:api",
        "//job/data/text/tokenizer",
        "//job/io",
        "@env//:json",
        "@env//:utf8proc",
    ],
    deps = ["//core/base"],
)
