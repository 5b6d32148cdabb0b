# What shows the inside of a run or a plan to other programs: TensorBoard, and a browser.

load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/train:__pkg__",
    "//test:__subpackages__",
])

proto_cc_library(
    name = "event_proto",
    srcs = ["event.proto"],
)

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
    implementation_deps = [
        ":event_proto",
        "//core/base",
        "//scheduler/cost",
        "@env//:json",
    ],
    deps = [
        "//job/io",
        "//job/planner",
    ],
)
