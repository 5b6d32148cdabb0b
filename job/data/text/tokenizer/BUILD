# The tokenizers of Hugging Face's tokenizer.json.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

engine_library(
    name = "tokenizer",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["unicode.h"],
    ),
    hdrs = ["unicode.h"],
    implementation_deps = [
        "//core/base",
        "//job/io",
        "@env//:glog",
        "@env//:json",
        "@env//:pcre2",
        "@env//:protobuf",
        "@env//:utf8proc",
    ],
    deps = ["//job:tokenizer_api"],
)
