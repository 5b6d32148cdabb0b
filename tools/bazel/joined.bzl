"""Compiles a few sources as one file, since most of the time for each goes on the templates that all of them use."""

# More would shorten a cold build, and lengthen the one after an edit.
_MOST_IN_ONE_FILE = 8

# GCC takes each part for a header, where a member may not have a private type. The #undef tells clang-tidy that an
# #include after it repeats none before it.
_JOIN = """awk 'NR == 1 { print "#pragma GCC diagnostic ignored \\"-Wsubobject-linkage\\"" }
    FNR == 1 { print "#undef SLUICE_NEXT_FILE\\n#line 1 \\"" FILENAME "\\"" } 1' $(SRCS) >$@"""

def join_sources(name, srcs):
    """Joins the .cc files of each folder, so their private names must differ.

    Args:
      name: Of the target that compiles them.
      srcs: Its files.

    Returns:
      `srcs`, with the joined files in place of their parts.
    """
    result, folders = [], {}
    for src in sorted(srcs):
        if src.endswith(".cc"):
            folders.setdefault(src[:src.rfind("/") + 1], []).append(src)
        else:
            result.append(src)
    for folder, files in folders.items():
        count = (len(files) + _MOST_IN_ONE_FILE - 1) // _MOST_IN_ONE_FILE
        for i in range(count):
            joined = "%s%s_%d.joined" % (folder, name, i)
            parts = files[i * len(files) // count:(i + 1) * len(files) // count]
            native.genrule(name = joined, srcs = parts, outs = [joined + ".cc"], cmd = _JOIN)
            result.append(joined + ".cc")
    return result
