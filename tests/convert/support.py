"""Running the command, and what "within one quantization step" means."""

import hashlib
import re
import shutil

import torch

from dsquant import cli


class LeavesAMark:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.path))


# How far the next steps may stray from the unconverted run's, by bits. Settling jitters those of 4.
STRAYING = {32: 0.1, 8: 0.1, 4: 0.75}


def convert(source, output, *options):
    """Run `dsquant convert`, and check that it left its input alone."""
    before = fingerprint(source)
    arguments = cli.parse(["convert", *map(str, (source, output, *options))])
    try:
        arguments.run(arguments)
    finally:
        assert fingerprint(source) == before
    return output


def fingerprint(folder):
    return {
        path: path.is_file() and hashlib.sha256(path.read_bytes()).digest()
        for path in folder.rglob("*")
    }


def flip_a_bit(path, after=None):
    """The lowest of a float: in the middle of the file, or in the record that `after` names."""
    content = bytearray(path.read_bytes())
    place = content.index(after) + 512 if after else len(content) // 2
    content[place - place % 4] ^= 1
    path.write_bytes(content)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def announced_size(capsys):
    number, unit = re.findall(r"Disk +([\d.]+) (k|M)B", capsys.readouterr().out)[-1]
    return float(number) * {"k": 1e3, "M": 1e6}[unit]


def assert_close(actual, expected, name, bits, largest):
    """One step of the codecs' curves. `largest` bounds every block's maximum."""
    assert actual.shape == expected.shape, name
    if bits == 32:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda m: f"{name}: {m}")
        return
    if name.endswith("exp_avg_sq"):
        # The grid spans at most 72 or 21 octaves, and lifts what lies below it.
        ratio, floor = (1.3, largest * 2**-72) if bits == 8 else (3.0, largest * 2**-21)
        assert (actual <= (expected + floor) * ratio).all(), name
        assert (expected <= actual * ratio).all(), name
    else:
        growth, top = (1 / 16, 247) if bits == 8 or name.endswith("slow") else (1 / 2, 11)
        assert ((actual - expected).abs() <= growth * (expected.abs() + largest / top)).all(), name


def assert_moments_close(actual, expected, bits):
    assert actual.keys() == expected.keys()
    assert expected
    for name, values in expected.items():
        kind = name.rpartition("/")[2]
        largest = max(other.abs().max() for key, other in expected.items() if key.endswith(kind))
        assert values.any(), name
        assert_close(actual[name], values, name, bits, largest)
