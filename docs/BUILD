# For the tests that hold the manual to the code.
filegroup(
    name = "docs",
    srcs = glob([
        "*.json",
        "*.md",
    ]),
    visibility = ["//test:__subpackages__"],
)
