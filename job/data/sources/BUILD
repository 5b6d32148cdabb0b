# The stock sources of samples.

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
