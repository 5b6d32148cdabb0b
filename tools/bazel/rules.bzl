"""Rules for the engine's libraries, protoc and nvcc, which need no downloaded rule sets."""

load("@cuda//:paths.bzl", "CUDA_HOME", "REQUIRES_CUDA")
load("@env//:paths.bzl", "PREFIX")
load(":joined.bzl", "join_sources")
load(":precompiled.bzl", "flags_of", "precompiled_label")
load(":sanitizers.bzl", "by_sanitizer", "coverage_flags")

def _library(name, kind, srcs = [], copts = [], implementation_deps = [], joined = True, precompiled = True, **kwargs):
    def headers(sanitizer):
        return [precompiled_label(kind, sanitizer)] if srcs and precompiled else []

    def flags(sanitizer):
        forced = ["-include%s/%s.inc" % (label.package, label.name) for label in headers(sanitizer)]
        return flags_of(kind, sanitizer) + coverage_flags(name, sanitizer) + forced

    # Bazel would make the headers among `srcs` an input of every dependant, which each change would then rebuild.
    if [src for src in srcs if src.endswith(".h")]:
        native.cc_library(name = name + "_private", textual_hdrs = [src for src in srcs if src.endswith(".h")])
        implementation_deps = implementation_deps + [name + "_private"]
        srcs = [src for src in srcs if not src.endswith(".h")]
    native.cc_library(
        name = name,
        srcs = join_sources(name, srcs) if joined else srcs,
        copts = copts + by_sanitizer(name, flags),
        implementation_deps = implementation_deps + by_sanitizer(name, headers),
        alwayslink = True,
        linkstatic = True,
        **kwargs
    )

def engine_library(name, openmp = False, **kwargs):
    """A part of libsluice.so, or of the command: all of it is linked in, used or not."""
    _library(name, "openmp" if openmp else "engine", **kwargs)

def test_library(name, optimized = False, **kwargs):
    """Code for tests. Optimizing it would take longer than running it, unless it does much arithmetic."""
    _library(name, "engine" if optimized else "test", testonly = True, **kwargs)

def engine_test(name, srcs, deps, **kwargs):
    """A cc_test whose sources are a test_library."""
    test_library(name = name + "_cases", srcs = srcs, deps = deps)
    native.cc_test(name = name, deps = [name + "_cases"], **kwargs)

def _headers_impl(ctx):
    contexts = [d[CcInfo].compilation_context for d in ctx.attr.deps]
    return [CcInfo(compilation_context = cc_common.merge_compilation_contexts(compilation_contexts = contexts))]

# The headers of `deps` without their code, for what gets that code from libsluice.so.
headers_only = rule(implementation = _headers_impl, attrs = {"deps": attr.label_list(providers = [CcInfo])})

def shared_engine(name, header, deps, **kwargs):
    """Links `deps` into lib<name>.so, and offers it with their headers as `name`.

    Args:
      name: Of the target, and of the library.
      header: Programs include this one as "<name>/<name>.h", as they do the installed one.
      deps: The parts of the library.
      **kwargs: For both targets.
    """
    library = "lib%s.so" % name
    native.cc_binary(
        name = library,
        linkshared = True,
        linkopts = ["-Wl,-soname," + library, "-Wl,-z,defs"],
        deps = deps,
        **kwargs
    )
    headers_only(name = name + "_headers", deps = deps)
    native.genrule(
        name = name + "_include",
        outs = ["%s/%s.h" % (name, name)],
        cmd = "echo '#include \"%s\"  // IWYU pragma: export' >$@" % header,
    )
    native.cc_library(
        name = name,
        srcs = [library],
        hdrs = [name + "_include"],
        linkopts = [
            # A program that is copied out of Bazel's tree finds the library beside itself.
            "-Wl,-rpath,$$ORIGIN",
            # The linker checks what the library needs in turn, but seeks -rpath folders in its sysroot.
            "-Wl,-rpath-link,%s/lib" % PREFIX,
        ],
        deps = [name + "_headers", "@env//:absl"],
        **kwargs
    )

def proto_cc_library(name, srcs, deps = [], **kwargs):
    """Compiles .proto files, imported by their path from the workspace root; deps are other such targets."""
    stems = [s.removesuffix(".proto") for s in srcs]
    hdrs, ccs = [s + ".pb.h" for s in stems], [s + ".pb.cc" for s in stems]
    native.filegroup(name = name + "_srcs", srcs = srcs + [d + "_srcs" for d in deps], **kwargs)
    native.genrule(
        name = name + "_gen",
        srcs = srcs + [d + "_srcs" for d in deps],
        outs = hdrs + ccs,
        tools = ["@env//:protoc"],
        cmd = "$(location @env//:protoc) -I. -I%s/include --cpp_out=$(GENDIR) %s" %
              (PREFIX, " ".join(["$(location %s)" % s for s in srcs])),
    )
    engine_library(name = name, srcs = ccs, hdrs = hdrs, joined = False, deps = deps + ["@env//:protobuf"], **kwargs)

def proto_with_comments(name, src, out):
    """Writes the bytes of a FileDescriptorSet, to #include in an array. Generated code drops the comments that it has."""
    native.genrule(
        name = name,
        srcs = [src],
        outs = [out],
        tools = ["@env//:protoc"],
        cmd = "$(location @env//:protoc) -I. -I%s/include --include_source_info -o /dev/stdout $< | " % PREFIX +
              "od -An -v -tu1 | sed -E 's/[0-9]+/&,/g' >$@",
    )

def if_cuda(items):
    return [] if REQUIRES_CUDA else items

_ARCHITECTURES = [80, 90, 100, 120]

def _nvcc_impl(ctx):
    cc = cc_common.merge_compilation_contexts(
        compilation_contexts = [d[CcInfo].compilation_context for d in ctx.attr.deps],
    )
    objects = []
    for src in ctx.files.srcs:
        obj = ctx.actions.declare_file("_objs/%s/%s.pic.o" % (ctx.label.name, src.basename))
        args = ctx.actions.args()
        args.add_all(["-ccbin", PREFIX + "/bin/x86_64-conda-linux-gnu-g++", "-std=c++20", "-O3", "-DNDEBUG"])
        args.add_all(["-Xcompiler=-fPIC", "--expt-relaxed-constexpr", "-I.", "-I" + ctx.bin_dir.path])
        args.add_all(["-gencode=arch=compute_%d,code=sm_%d" % (number, number) for number in _ARCHITECTURES])

        args.add("-gencode=arch=compute_90,code=compute_90")  # For cards that come later.

        # For compute-sanitizer's reports. Not in the package, since it holds the build's paths.
        if ctx.var.get("kernel_lines") == "yes":
            args.add("-lineinfo")

        # Registers that spill, or an array on a thread's stack, cost a kernel its speed.
        args.add("-Xptxas=-warn-spills,-warn-lmem-usage,-Werror")
        args.add_all(cc.defines, format_each = "-D%s")
        args.add_all(cc.includes, format_each = "-I%s")
        args.add_all(cc.system_includes, before_each = "-isystem")
        args.add_all(["-c", src, "-o", obj])
        ctx.actions.run(
            executable = CUDA_HOME + "/bin/nvcc",
            arguments = [args],
            inputs = depset([src, ctx.file._stamp] + ctx.files.hdrs, transitive = [cc.headers]),
            outputs = [obj],
            env = {"PATH": "/usr/bin:/bin"},
            mnemonic = "Nvcc",
        )
        objects.append(obj)
    return [DefaultInfo(files = depset(objects))]

_nvcc = rule(
    implementation = _nvcc_impl,
    attrs = {
        "srcs": attr.label_list(allow_files = [".cu"]),
        "hdrs": attr.label_list(allow_files = True),
        "deps": attr.label_list(providers = [CcInfo]),
        "_stamp": attr.label(default = "@env//:stamp", allow_single_file = True),
    },
)

def cuda_library(name, srcs, hdrs = [], deps = [], **kwargs):
    """A cc_library of .cu files; skipped by `//...` where there is no CUDA toolkit."""
    deps = deps + ["@cuda//:cudart"]
    _nvcc(name = name + "_objs", srcs = srcs, hdrs = hdrs, deps = deps, target_compatible_with = REQUIRES_CUDA)
    native.cc_library(name = name, srcs = [name + "_objs"], hdrs = hdrs, deps = deps, linkstatic = True, **kwargs)
