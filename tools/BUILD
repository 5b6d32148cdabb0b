filegroup(
    name = "scripts",
    srcs = [
        "bazelw",
        "environment.yml",
        "test",
    ] + glob(["setup/*"]),
    visibility = ["//test/tools/setup:__pkg__"],
)
