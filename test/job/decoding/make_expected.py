"""Makes tiny image files, decodes them with Pillow, and writes expected.safetensors beside this file.

    tools/pytorch test/job/decoding/make_expected.py

"NAME/file" holds a file's bytes and "NAME/pixels" its RGB pixels. "NAME/upright" is those after EXIF's turn,
and "NAME/2" to "NAME/8" are at a reduced scale. A file without pixels is one to refuse.
"""

import io
import pathlib
import struct
import subprocess
import zlib

import numpy as np
from PIL import Image, ImageOps
from safetensors.numpy import save_file

RANDOM = np.random.default_rng(0)
SMALL = (13, 9)
TENSORS = {}


def noise(*shape, below=256):
    return RANDOM.integers(0, below, shape)


def picture(size=SMALL, mode="RGB"):
    """Blotches of strong colour, so that a wrong neighbour shows."""
    coarse = (size[0] // 2, size[1] // 2)
    data = noise(coarse[0] * coarse[1] * len(mode)).astype(np.uint8).tobytes()
    return Image.frombytes(mode, coarse, data).resize(size)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def add_refused(name, file):
    TENSORS[f"{name}/file"] = np.frombuffer(file, np.uint8)


def add(name, file, reduced=False):
    add_refused(name, file)
    image = Image.open(io.BytesIO(file))
    if image.mode == "I;16":  # Pillow's conversion clips these, though it scales 16-bit colour.
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    TENSORS[f"{name}/pixels"] = np.array(image.convert("RGB"))
    if image.getexif():
        TENSORS[f"{name}/upright"] = np.array(ImageOps.exif_transpose(image).convert("RGB"))
    for reduction in (2, 4, 8) if reduced else ():
        image = Image.open(io.BytesIO(file))
        image.draft(None, (image.width // reduction, image.height // reduction))
        TENSORS[f"{name}/{reduction}"] = np.array(image.convert("RGB"))


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x10F] = "maker"
    tags[0x112] = orientation
    return tags.tobytes()


def cjpeg(image, *options):
    command = ["cjpeg", "-optimize", *options]
    return subprocess.run(command, input=saved(image, "PPM"), capture_output=True, check=True).stdout


def jpeg(image, **options):
    return saved(image, "JPEG", optimize=True, **options)


def ycck(image):
    """Pillow writes only CMYK, inverted; so it is given YCCK's channels, and the Adobe marker is changed."""
    channels = [*ImageOps.invert(image).convert("YCbCr").split(), Image.new("L", image.size, 255)]
    file = bytearray(jpeg(Image.merge("CMYK", [ImageOps.invert(c) for c in channels]), quality=95))
    file[file.index(b"Adobe") + 11] = 2
    return bytes(file)


def without_segments(file, marker):
    while (at := file.find(marker)) >= 0:
        file = file[:at] + file[at + 2 + int.from_bytes(file[at + 2 : at + 4]) :]
    return file


def add_jpegs():
    large = (43, 35)
    for name, sample in {"444": "1x1", "422": "2x1", "420": "2x2", "440": "1x2", "411": "4x1"}.items():
        add(f"jpeg_{name}", cjpeg(picture(large), "-sample", sample), reduced=True)
    add("jpeg_progressive", jpeg(picture(large), progressive=True), reduced=True)
    add("jpeg_grey", jpeg(picture((27, 19), "L")), reduced=True)
    add("jpeg_cmyk", jpeg(picture((27, 19), "CMYK"), subsampling=2), reduced=True)
    add("jpeg_ycck", ycck(picture()))
    add("jpeg_rgb", cjpeg(picture(), "-rgb"))
    add("jpeg_restarts", cjpeg(picture((35, 19)), "-restart", "1B"))
    add("jpeg_arithmetic", cjpeg(picture(), "-arithmetic"))
    add("jpeg_one_pixel", jpeg(Image.new("RGB", (1, 1), (10, 200, 90))))
    add("jpeg_video_frame", without_segments(saved(picture(), "JPEG"), b"\xff\xc4"))
    file = jpeg(picture((91, 11)), progressive=True)
    add("jpeg_first_scan_only", file[: file.index(b"\xff\xc4", file.index(b"\xff\xda"))] + b"\xff\xd9")

    file = jpeg(picture())
    add("jpeg_trailing_bytes", file + b"\xff\xe1\xff\xff and more")
    add("jpeg_stray_bytes", file.replace(b"\xff\xda", b"ab\xff\xff\xda").replace(b"\xff\xd9", b"cd\xff\xd9"))
    add("jpeg_thumbnail", jpeg(picture((24, 40)), exif=exif(1) + file))

    add("jpeg_red_cmyk", jpeg(Image.new("CMYK", (4, 4), (0, 255, 255, 0))))
    add("jpeg_red_ycck", ycck(Image.new("RGB", (4, 4), (255, 0, 0))))
    add("jpeg_grey_128", jpeg(Image.new("L", (4, 4), 128)))
    add("jpeg_40x20_turned", jpeg(picture((40, 20)), exif=exif(6)), reduced=True)
    for orientation in range(10):
        add(f"jpeg_exif_{orientation}", jpeg(picture((7, 5)), exif=exif(orientation, "<>"[orientation % 2])))
    add_refused("jpeg_12_bits", cjpeg(picture(), "-precision", "12"))
    add_refused("jpeg_lossless", cjpeg(picture(), "-lossless", "1"))


def packed(samples, bits):
    """Big-endian, and padded to whole bytes."""
    return np.packbits((samples.reshape(-1, 1) >> np.arange(bits)[::-1]) & 1).tobytes()


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(samples, colour_type, bits, interlaced=False, before=b"", after=b""):
    adam7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    passes = [samples[y::down, x::across] for x, y, across, down in adam7] if interlaced else [samples]
    data = zlib.compress(b"".join(b"\0" + packed(row, bits) for rows in passes for row in rows if row.size))
    header = struct.pack(">II5B", samples.shape[1], samples.shape[0], bits, colour_type, 0, 0, interlaced)
    pixels = chunk(b"IDAT", data[:9]) + chunk(b"IDAT", data[9:])
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + before + pixels + after + chunk(b"IEND")


def add_pngs():
    kinds = {  # The colour type, its channels and its depths.
        "grey": (0, 1, (1, 2, 4, 8, 16)),
        "rgb": (2, 3, (8, 16)),
        "palette": (3, 1, (1, 2, 4, 8)),
        "grey_alpha": (4, 2, (8, 16)),
        "rgba": (6, 4, (8, 16)),
    }
    for name, (colour_type, channels, depths) in kinds.items():
        for bits in depths:
            samples = noise(6, 9, channels, below=1 << bits)
            palette = chunk(b"PLTE", RANDOM.bytes(3 * min(1 << bits, 40))) if name == "palette" else b""
            add(f"png_{name}_{bits}", png(samples, colour_type, bits, before=palette))
            if bits in (2, 8):
                add(f"png_{name}_{bits}_interlaced", png(samples, colour_type, bits, True, palette))
            if bits == 8 and colour_type < 4:
                clear = chunk(b"tRNS", bytes(range(30)) if palette else packed(samples[0, 0], 16))
                add(f"png_{name}_transparent", png(samples, colour_type, bits, before=palette + clear))
    add("png_filtered", saved(picture(), "PNG"))
    add("png_16_bit_levels", png(np.array([[0, 32896, 65535]]), 0, 16, interlaced=True))
    add("png_gamma", png(noise(3, 4, 3), 2, 8, before=chunk(b"gAMA", struct.pack(">I", 100000))))
    add("png_exif", saved(picture(), "PNG", exif=exif(8)))
    add("png_exif_last", png(noise(3, 4, 3), 2, 8, after=chunk(b"eXIf", exif(5)[6:])))
    add("png_no_end", png(noise(3, 4, 3), 2, 8)[:-12])


def riff(kind, data):
    return kind + struct.pack("<I", len(data)) + data + b"\0" * (len(data) % 2)


def animation(canvas, corner, first):
    def numbers(*values):
        return b"".join(value.to_bytes(3, "little") for value in values)

    chunks = riff(b"VP8X", b"\2\0\0\0" + numbers(canvas[0] - 1, canvas[1] - 1)) + riff(b"ANIM", b"\xff" * 6)
    for frame in (first, picture(first.size)):
        place = numbers(corner[0] // 2, corner[1] // 2, frame.width - 1, frame.height - 1, 100)
        chunks += riff(b"ANMF", place + b"\0" + saved(frame, "WEBP")[12:])
    return riff(b"RIFF", b"WEBP" + chunks)


def add_webps():
    add("webp_lossy", saved(picture((43, 35)), "WEBP", quality=30))
    add("webp_lossless", saved(picture(), "WEBP", lossless=True))
    add("webp_lossy_alpha", saved(picture(mode="RGBA"), "WEBP"))
    add("webp_lossless_alpha", saved(picture(mode="RGBA"), "WEBP", lossless=True))
    frames = [picture(mode="RGBA") for _ in range(2)]
    add("webp_animation", saved(frames[0], "WEBP", save_all=True, append_images=frames[1:]))
    add("webp_animation_inset", animation((25, 19), (6, 4), picture()))
    add("webp_exif", saved(picture(), "WEBP", exif=exif(7)))


def bmp(bits, header_bytes=40, masks=(), top_down=False, colours=0, compression=0):
    width, height = 9, 5
    if header_bytes == 12:
        header = struct.pack("<I4H", 12, width, height, 1, bits)
    else:
        fields = (width, -height if top_down else height, 1, bits, 3 if masks else compression, colours)
        header = struct.pack(f"<IiiHHI12xI4x{len(masks)}I", header_bytes, *fields, *masks)
    header = header.ljust(header_bytes, b"\0")
    if bits <= 8:
        header += RANDOM.bytes((colours or 1 << bits) * (3 if header_bytes == 12 else 4))
    body = header + RANDOM.bytes((width * bits + 31) // 32 * 4 * height)
    return b"BM" + struct.pack("<III", 14 + len(body), 0, 14 + len(header)) + body


def add_bmps():
    for bits in (1, 4, 8, 16, 24, 32):
        add(f"bmp_{bits}", bmp(bits))
    add("bmp_4_old", bmp(4, 12))
    add("bmp_24_old", bmp(24, 12))
    add("bmp_8_short_palette", bmp(8, 108, colours=100))
    add("bmp_24_top_down", bmp(24, top_down=True))
    add("bmp_16_fields", bmp(16, masks=(0xF800, 0x7E0, 0x1F)))
    add("bmp_32_fields", bmp(32, 124, masks=(0xFF000000, 0xFF0000, 0xFF00, 0xFF)))
    add("bmp_32_empty_fields", bmp(32, 56, masks=(0, 0, 0, 0)))
    add_refused("bmp_rle", bmp(4, compression=2))
    add_refused("bmp_split_field", bmp(16, masks=(0xF801, 0x7E0, 0x1E)))


def gif(canvas, corner, size, colours=None, own_colours=None, transparent=None):
    """One frame of indices below 16, each after a code that clears the dictionary."""

    def flags(palette):
        return 0x80 | (len(palette) // 3).bit_length() - 2 if palette else 0

    codes = [code for index in noise(size[0] * size[1], below=16) for code in (16, int(index))] + [17]
    data = sum(code << 5 * i for i, code in enumerate(codes)).to_bytes((5 * len(codes) + 7) // 8, "little")
    control = b"" if transparent is None else b"!\xf9\4\1\0\0" + bytes([transparent, 0])
    screen = struct.pack("<HHBBB", *canvas, flags(colours), 3, 0) + (colours or b"")
    frame = b"," + struct.pack("<4HB", *corner, *size, flags(own_colours)) + (own_colours or b"")
    return b"GIF89a" + screen + control + frame + bytes([4, len(data)]) + data + b"\0;"


def add_gifs():
    add("gif_plain", saved(picture(), "GIF", interlace=False, comment=b"x" * 300))
    add("gif_interlaced", saved(picture((19, 21)), "GIF", interlace=True))
    add("gif_grey", saved(picture(mode="L"), "GIF"))
    add("gif_animation", saved(picture(), "GIF", save_all=True, append_images=[picture()], loop=0))
    add("gif_inset", gif((12, 9), (3, 2), (7, 5), RANDOM.bytes(48)))
    add("gif_inset_transparent", gif((12, 9), (3, 2), (7, 5), RANDOM.bytes(48), transparent=5))
    add("gif_past_its_canvas", gif((6, 4), (3, 2), (7, 5), RANDOM.bytes(48)))
    add("gif_own_palette", gif((7, 5), (0, 0), (7, 5), RANDOM.bytes(48), RANDOM.bytes(48)))
    add("gif_short_palette", gif((7, 5), (0, 0), (7, 5), RANDOM.bytes(12)))
    add("gif_short_grey_palette", gif((7, 5), (0, 0), (7, 5), bytes([0, 0, 0, 1, 1, 1])))
    plain = gif((7, 5), (0, 0), (7, 5), bytes(range(48)))
    add("gif_stray_byte", plain[:61] + b"\0" + plain[61:])
    add("gif_no_palette", gif((7, 5), (0, 0), (7, 5)))


add_jpegs()
add_pngs()
add_webps()
add_bmps()
add_gifs()
add_refused("tiff", saved(picture((4, 4)), "TIFF"))
save_file(TENSORS, pathlib.Path(__file__).with_name("expected.safetensors"))
