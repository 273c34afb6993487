"""The CRCs in torch.save's files."""

import contextlib
import random

import pytest
import torch
import torch.utils.serialization

from dsquant.checkpoint import integrity

CONTENT = {"weight": torch.arange(3000.0), "step": 7, "bias": torch.ones(5)}


def test_a_flipped_bit_is_named_or_changes_nothing(tmp_path):
    path, draw = tmp_path / "file.pt", random.Random(0)
    torch.save(CONTENT, path)
    assert integrity.damage_in(path) is None
    whole = path.read_bytes()
    for place in draw.sample(range(len(whole)), 300):
        flipped = bytes([whole[place] ^ 1 << draw.randrange(8)])
        path.write_bytes(whole[:place] + flipped + whole[place + 1 :])
        if damage := integrity.damage_in(path):
            assert str(path) in damage
            continue
        with contextlib.suppress(RuntimeError):  # torch refuses some changes to the directory
            torch.testing.assert_close(torch.load(path), CONTENT, rtol=0, atol=0)


@pytest.mark.parametrize("content", [b"", bytes(4096), b"PK\x03\x04"])
def test_what_is_left_of_a_file_is_named(tmp_path, content):
    assert "file.pt cannot be read: No such file" in integrity.damage_in(tmp_path / "file.pt")
    (tmp_path / "file.pt").write_bytes(content)
    assert "file.pt is truncated or damaged" in integrity.damage_in(tmp_path / "file.pt")


def test_files_without_checksums_pass(tmp_path):
    torch.save(CONTENT, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(CONTENT, tmp_path / "unsummed.pt")
    assert [integrity.damage_in(path) for path in tmp_path.iterdir()] == [None, None]
