"""The sanitizers' flags, and the code that each covers when it does not cover all."""

_COMMON = ["-g1", "-DDCHECK_ALWAYS_ON"]

SANITIZERS = {
    "asan": _COMMON + [
        "-fno-omit-frame-pointer",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        # GCC's null checks break a constexpr function-pointer comparison in Abseil's hash maps.
        "-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute",
    ],
    "tsan": _COMMON + ["-fsanitize=thread"],
}

# Each entry is the start of a label.
_PARSERS = [
    "//comm/control:frame",
    "//job/checkpoint:manifest",
    "//job/data:",
    "//job/data/sources:",
    "//job/config:",
    "//job/io:",
    "//job/data/image:decoder",
    "//job/data/text/",
    "//job/onnx:",
]
_COVERED = {
    "asan": _PARSERS + [
        "//job/data/image:",
        "//kernels/shared:",
        "//kernels/cpu:",
        "//kernels/cpu/gemm:",
        "//kernels/cpu/ops:",
        "//kernels/cpu/runtime:",
        # The same source with 16 lanes takes four minutes to instrument.
        "//kernels/cpu/vector:avx2",
        "//kernels/cpu/vector:baseline",
        "//kernels/cuda",
        "//test/fuzz:",
        "//test/gpu_sim:back_end_test",
        "//test/gpu_sim:simulation",
    ],
    "tsan": ["//actor:", "//comm/control:", "//comm/cpu:", "//test/actor:", "//test/comm:"],
}

def _is_among(name, prefixes):
    label = "//%s:%s" % (native.package_name(), name)
    return any([label.startswith(prefix) for prefix in prefixes])

def by_sanitizer(name, choose):
    """A select() of `choose(sanitizer)`, for the one that covers the library `name`, or else of `choose(None)`.

    Args:
      name: Of a library in this package.
      choose: Gives an attribute's value.

    Returns:
      The select(). What is not covered keeps its flags, and so is not compiled again.
    """
    choices = {"//conditions:default": choose(None)}
    for sanitizer in SANITIZERS:
        choices[Label(":%s_everywhere" % sanitizer)] = choose(sanitizer)

        # Generated code takes long to compile, and holds none of our faults.
        if _is_among(name, _COVERED[sanitizer]) and not name.endswith("_proto"):
            choices[Label(":%s_in_parts" % sanitizer)] = choose(sanitizer)
    return select(choices)

def coverage_flags(name, sanitizer):
    """The parsers tell test/fuzz which way they went. In any other program that is a call that does nothing."""
    return ["-fsanitize-coverage=trace-pc"] if sanitizer == "asan" and _is_among(name, _PARSERS) else []
