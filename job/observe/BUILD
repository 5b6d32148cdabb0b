load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library")

proto_cc_library(
    name = "event_proto",
    srcs = ["event.proto"],
)

# What shows the inside of a run or a plan to other programs: TensorBoard, and a browser.
PUBLIC = [
    "event_file.h",
    "plan_page.h",
]

engine_library(
    name = "observe",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    visibility = ["//job:__subpackages__"],
    deps = [
        ":event_proto",
        "//job:api",
        "//job/files",
        "//scheduler",
        "@env//:json",
        "@env//:protobuf",
    ],
)
