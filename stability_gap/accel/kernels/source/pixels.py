"""Pick images and move their pixels. kernels/pixels.py calls this kernel."""

from stability_gap.accel.kernels.source.memory import longs, octets, prefetch


def take_moved(
    pixels: int, size: int, rows: int, count: int, source: int, places: int, image: int, out: int
) -> None:
    """`image` is working memory: one black pixel, and then `size` more."""
    for n in range(count):
        for line in range(0, size + 64, 64):
            prefetch(pixels + longs(rows)[min(n + 2, count - 1)] * size + line)
        row = octets(pixels + longs(rows)[n] * size)
        to = octets(out + n * places)
        for i in range(size):
            octets(image)[1 + i] = row[i]
        for i in range(places):
            to[i] = octets(image + 1)[longs(source)[i]]
