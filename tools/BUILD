# Scripts that build, test, lint and package.

filegroup(
    name = "scripts",
    srcs = [
        "bazelw",
        "environment.yml",
        "test",
    ] + glob(["setup/*"]),
    visibility = ["//test/tools/setup:__pkg__"],
)

filegroup(
    name = "machine_check_scripts",
    srcs = glob(["machine_check/*.py"]),
    visibility = ["//test/gpu_sim:__pkg__"],
)
