"""What a file says about its audio reaches every output that has a place for it."""

import struct
from fractions import Fraction

import pytest
import soundfile
from file_support import FFMPEG, enhance, ffmpeg, needs_tools, probe, read, run, save

from diffbuf.files.broadcast import chunk

pytestmark = needs_tools
CHAPTERS = ";FFMETADATA1\ntitle=Folge 12\nartist=Zoë\n" + "".join(
    f"[CHAPTER]\nTIMEBASE=1/1000\nSTART={start}\nEND={end}\ntitle=Teil {start} ü\n"
    for start, end in ((0, 1600), (1600, 3000))
)


def tags(path):
    found = probe(path)
    both = found["streams"][0].get("tags", {}) | found["format"].get("tags", {})
    return {key.lower(): text for key, text in both.items()}


def chapters(path):
    return [
        (round(float(c["start_time"]), 2), c.get("tags", {}).get("title")) for c in probe(path)["chapters"]
    ]


def append(path, chunks, order="<"):
    data = bytearray(path.read_bytes() + chunks)
    data[4:8] = struct.pack(f"{order}I", len(data) - 8)
    path.write_bytes(data)


@pytest.fixture
def broadcast(tmp_path):
    save(tmp_path / "a.wav", 1, 48000, 2)
    fields = (
        "-metadata time_reference=1728000000 -metadata originator=Recorder -metadata description=sSCENE=12"
    )
    return ffmpeg(tmp_path, f"-i a.wav -c:a pcm_s24le -af channelmap=0|1:FC+SL -write_bext 1 {fields} in.wav")


@pytest.mark.parametrize("target", ["out.wav", "out.rf64"])
def test_wav_keeps_its_chunks_byte_for_byte(identity_model, tmp_path, broadcast, target):
    added = [
        chunk(b"iXML", b"<BWFXML><SCENE>12</SCENE></BWFXML>\n"),
        chunk(b"cue ", struct.pack("<III4s8xI", 1, 1, 24000, b"data", 24000)),
        chunk(b"LIST", b"adtl" + chunk(b"labl", b"\1\0\0\0Cough\0")),
        chunk(b"smpl", bytes(36)),
    ]
    append(broadcast, b"".join(added) + chunk(b"MD5 ", bytes(16)))
    assert enhance(identity_model, broadcast, tmp_path / target).exit_code == 0
    before, after = broadcast.read_bytes(), (tmp_path / target).read_bytes()
    for name in (b"fmt ", b"bext"):
        at = before.index(name)
        added.append(before[at : at + 8 + int.from_bytes(before[at + 4 : at + 8], "little")])
    assert all(whole[8 * (target == "out.rf64") :] in after for whole in added)
    assert b"MD5 " not in after  # it was of the old samples
    assert chapters(tmp_path / target) == [(0.5, "Cough")]
    assert len(read(tmp_path / target)) == 48000


@pytest.mark.parametrize("extension", ["m4a", "mov", "mp3", "flac"])
def test_cue_point_becomes_a_chapter_at_its_time(identity_model, tmp_path, broadcast, extension):
    cue = chunk(b"cue ", struct.pack("<III4s8xI", 1, 1, 24000, b"data", 24000))
    append(broadcast, cue + chunk(b"LIST", b"adtl" + chunk(b"labl", b"\1\0\0\0Cough\0")))
    assert enhance(identity_model, broadcast, tmp_path / f"out.{extension}").exit_code == 0
    assert chapters(tmp_path / f"out.{extension}")[-1] == (0.5, "Cough")


def test_time_stamp_survives_a_round_through_flac(identity_model, tmp_path, broadcast):
    assert enhance(identity_model, broadcast, tmp_path / "out.flac").exit_code == 0
    assert enhance(identity_model, tmp_path / "out.flac", tmp_path / "out.wav").exit_code == 0
    expected = {"time_reference": "1728000000", "encoded_by": "Recorder", "comment": "sSCENE=12"}
    assert expected.items() <= tags(tmp_path / "out.wav").items()


@pytest.mark.parametrize(
    ("rate", "timecode", "frames"), [("25", "10:00:00:05", 900_005), ("30000/1001", "01:01:00;02", 109_692)]
)
def test_timecode_becomes_a_broadcast_time_stamp(identity_model, tmp_path, rate, timecode, frames):
    save(tmp_path / "a.wav", 1, 48000)
    source = ffmpeg(tmp_path, f"PICTURE -i a.wav -r {rate} -c:v mpeg4 -timecode '{timecode}' in.mov")
    assert enhance(identity_model, source, tmp_path / "out.wav").exit_code == 0
    assert int(tags(tmp_path / "out.wav")["time_reference"]) == round(frames * 48000 / Fraction(rate))


def test_aiff_keeps_its_markers(identity_model, tmp_path):
    marker = b"MARK" + struct.pack(">IHHI", 14, 1, 1, 8000) + b"\x05Cough"
    append(source := save(tmp_path / "in.aiff"), marker, ">")
    assert enhance(identity_model, source, tmp_path / "out.aiff").exit_code == 0
    assert marker in (tmp_path / "out.aiff").read_bytes()
    assert "should be" not in soundfile.info(tmp_path / "out.aiff").extra_info


@pytest.mark.parametrize("extension", ["mp3", "m4a", "flac", "ogg", "opus", "aiff", "mka", "mp4", "wav"])
@pytest.mark.parametrize("kind", ["mp3", "m4a"])
def test_episode_keeps_its_tags_chapters_and_cover(identity_model, tmp_path, kind, extension):
    save(tmp_path / "a.wav", 3, 48000)
    (tmp_path / "chapters.txt").write_text(CHAPTERS, encoding="utf-8")
    cover = ffmpeg(tmp_path, f"PICTURE -frames 1 cover.{'png' if kind == 'mp3' else 'jpg'}")
    inputs = f"-i a.wav -i {cover.name} -i chapters.txt -map 0 -map 1 -map_metadata 2"
    source = ffmpeg(tmp_path, f"{inputs} -c:v copy -disposition:v attached_pic in.{kind}")
    # The second round shows that what we write is also read back.
    for target in (tmp_path / f"once.{extension}", tmp_path / f"twice.{extension}"):
        assert enhance(identity_model, source, target, "--quiet").stderr == ""
        assert {"title": "Folge 12", "artist": "Zoë"}.items() <= tags(target).items()
        assert chapters(target) == [(0, "Teil 0 ü"), (1.6, "Teil 1600 ü")]
        assert run(*FFMPEG, "-i", target, "-an", "-c", "copy", "-f", "image2pipe", "-") == cover.read_bytes()
        source = target


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "mkv"])
@pytest.mark.parametrize("extension", ["flac", "m4a", "mkv"])
def test_tags_that_are_not_utf_8(identity_model, tmp_path, kind, extension):
    save(tmp_path / "a.wav")
    source = ffmpeg(
        tmp_path, f"-i a.wav -metadata title=CafXX -metadata:s title=CafXX -write_crc32 0 in.{kind}"
    )
    source.write_bytes(source.read_bytes().replace(b"CafXX", b"Caf\xe9!"))
    target = tmp_path / f"out.{extension}"
    assert enhance(identity_model, source, target).exit_code == 0
    assert tags(target)["title"] == "Café!"
