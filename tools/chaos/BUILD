exports_files(
    ["chaos.py"],
    visibility = ["//test/cli:__pkg__"],
)
