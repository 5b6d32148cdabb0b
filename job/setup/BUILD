# Turns a job file into calls of the C++ API.

filegroup(
    name = "srcs",
    srcs = glob(["**/*.cc"]),
    visibility = ["//job/train:__pkg__"],
)

filegroup(
    name = "hdrs",
    srcs = glob(["**/*.h"]),
    visibility = ["//job/train:__pkg__"],
)
