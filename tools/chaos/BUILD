# Runs jobs while it breaks them.

exports_files(
    ["chaos.py"],
    visibility = ["//test/cli:__pkg__"],
)
