# Files of texts and chats, as documents of tokens in rows.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

engine_library(
    name = "corpus",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = [
        "//core/base",
        "//job/data/text/tokenizer",
        "@env//:utf8proc",
    ],
    deps = [
        "//job:tokenizer_api",
        "//job/data",
        "//job/data/text/template",
    ],
)
