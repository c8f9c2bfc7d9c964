"""A video keeps all but its noise: pictures, subtitles, chapters, timecode, every track, and their sync."""

import numpy as np
import pytest
from file_support import (
    FFMPEG,
    assert_refused,
    enhance,
    ffmpeg,
    lag,
    listing,
    needs_tools,
    probe,
    read,
    run,
    samples,
    save,
)
from support import level_db, snr_db, write_gain_model

pytestmark = needs_tools
RATE = 48000
CHAPTERS = ";FFMETADATA1\ntitle=Talk\n" + "".join(
    f"[CHAPTER]\nTIMEBASE=1/1000\nSTART={start}\nEND={start + 2000}\ntitle=Teil {start} ü\n"
    for start in (0, 2000)
)


@pytest.fixture
def original(tmp_path):
    (tmp_path / "chapters.txt").write_text(CHAPTERS, encoding="utf-8")
    (tmp_path / "words.srt").write_text("1\n00:00:01,000 --> 00:00:02,500\nHello\n")
    return read(save(tmp_path / "a.wav", 4, RATE))


@pytest.fixture(scope="module")
def quieter_model(tmp_path_factory):
    return write_gain_model(tmp_path_factory.mktemp("models") / "quieter.onnx", 0.5)


def packets(path, streams):
    """The time and checksum of each packet."""
    options = (
        "-select_streams",
        streams,
        "-show_data_hash",
        "crc32",
        "-show_entries",
        "packet=pts_time,data_hash",
    )
    return [(round(float(p["pts_time"]), 3), p["data_hash"]) for p in probe(path, *options)["packets"]]


def heard(path, track=0):
    """A track from time zero on, as another program plays it."""
    options = (
        "-map",
        f"0:a:{track}",
        "-af",
        "aresample=48000:async=1:min_hard_comp=0.001:first_pts=0",
        "-ac",
        1,
    )
    return np.frombuffer(run(*FFMPEG, "-copyts", "-i", path, *options, "-f", "f32le", "-"), "<f4")[:, None]


def described(path):
    keys = "codec_type", "width", "sample_aspect_ratio", "color_primaries", "side_data_list", "disposition"
    tags = "language", "title", "timecode", "filename"
    found = probe(path)
    streams = [[*map(s.get, keys), *map(s.get("tags", {}).get, tags)] for s in found["streams"]]
    chapters = [(round(float(c["start_time"]), 2), c["tags"]["title"]) for c in found["chapters"]]
    return streams, chapters, found["format"]["tags"].get("title")


@pytest.mark.parametrize(
    ("options", "codec"),
    [
        ("-c:s mov_text -timecode 10:00:00:00 in.mp4", "aac"),
        (
            "-c:v libx265 -x265-params log-level=0 -tag:v hvc1 -color_primaries bt2020 -c:s mov_text in.mp4",
            "aac",
        ),
        (
            "-c:v prores -c:a pcm_s24le -c:s mov_text -r 30000/1001 -timecode '01:00:00;02' in.mov",
            "pcm_s24le",
        ),
        (
            "-c:v mpeg4 -c:a flac -aspect 16:9 -attach words.srt -metadata:s:t mimetype=text/plain in.mkv",
            "flac",
        ),
        ("-c:a libopus -vf \"select='lt(mod(n,10),7)'\" -vsync vfr in.mkv", "opus"),
        ("-c:v libvpx -deadline realtime -c:a libopus in.webm", "opus"),
    ],
    ids=["h264", "hevc", "prores", "attachment", "variable rate", "webm"],
)
def test_all_else_is_untouched(quieter_model, tmp_path, original, options, codec):
    inputs = "PICTURE -i a.wav -i words.srt -i chapters.txt -map 0 -map 1 -map 2 -map_metadata 3"
    source = ffmpeg(tmp_path, f"{inputs} -metadata:s:a language=deu -metadata:s:s language=eng {options}")
    target = source.with_stem("out")
    assert enhance(quieter_model, source, target, "--quiet").stderr == ""
    assert described(target) == described(source)
    for streams in ("v", "s"):
        assert packets(target, streams)[:99] == packets(source, streams)[:99]
    before, after = probe(source)["streams"], probe(target)["streams"]
    assert (after[0]["codec_tag"], after[1]["codec_name"]) == (before[0]["codec_tag"], codec)
    assert abs(lag(heard(source), heard(target))) <= 48
    assert level_db(heard(target)) < level_db(original) - 5


@pytest.mark.parametrize("extension", ["mp4", "mkv"])
def test_aspect_ratio_that_only_the_container_states(identity_model, tmp_path, original, extension):
    ffmpeg(tmp_path, "PICTURE -i a.wav square.mp4")
    source = ffmpeg(tmp_path, "-i square.mp4 -c copy -aspect 2:1 in.mkv")
    result = enhance(identity_model, source, tmp_path / f"out.{extension}")
    if extension == "mkv":
        assert "aspect ratio" in result.stderr
    else:
        assert probe(tmp_path / f"out.{extension}")["streams"][0]["display_aspect_ratio"] == "2:1"


def test_phone_video_keeps_its_rotation_and_keys(identity_model, tmp_path, original):
    ffmpeg(tmp_path, "PICTURE -i a.wav upright.mp4")
    keys = "-movflags use_metadata_tags -metadata com.apple.quicktime.model=Phone"
    source = ffmpeg(tmp_path, f"-i upright.mp4 -c copy -metadata:s:v rotate=90 {keys} in.mov")
    assert enhance(identity_model, source, tmp_path / "out.mov").exit_code == 0
    assert described(tmp_path / "out.mov") == described(source)
    assert probe(tmp_path / "out.mov")["format"]["tags"]["com.apple.quicktime.model"] == "Phone"


@pytest.mark.parametrize("extension", ["mp4", "mov", "mkv"])
@pytest.mark.parametrize(
    "line",
    [
        "PICTURE -itsoffset 0.5 -i a.wav in.mp4",
        "-itsoffset 0.5 PICTURE -i a.wav -vsync passthrough in.mp4",
        "PICTURE -i a.wav -af \"aselect='not(between(t,1,2))'\" -c:a aac in.mkv",
        "PICTURE -i a.wav -c:v libx264 -c:a aac in.ts",
        "PICTURE -i a.wav -c:v mpeg4 -c:a pcm_s16le in.avi",
        "PICTURE -i a.wav in.mxf",
    ],
    ids=["late sound", "late picture", "gap", "broadcast", "avi", "mxf"],
)
@pytest.mark.filterwarnings("ignore:.*gaps")
def test_sound_stays_in_sync(identity_model, tmp_path, original, line, extension):
    def offset(path):
        """How long after the first picture the end of the speech is heard."""
        return lag(original[2 * RATE :], heard(path)) / RATE - float(probe(path)["streams"][0]["start_time"])

    source, target = ffmpeg(tmp_path, line), tmp_path / f"out.{extension}"
    assert enhance(identity_model, source, target).exit_code == 0
    assert offset(target) == pytest.approx(offset(source), abs=0.002)


def test_late_picture_stays_late_in_avi(identity_model, tmp_path, original):
    source = ffmpeg(
        tmp_path, "-itsoffset 0.4 PICTURE -i a.wav -vsync passthrough -c:v mpeg4 -c:a flac in.mkv"
    )
    assert enhance(identity_model, source, tmp_path / "out.avi").exit_code == 0
    assert packets(tmp_path / "out.avi", "v")[0] == packets(source, "v")[0]
    assert lag(original, heard(tmp_path / "out.avi")) == 0


def test_clips_joined_without_encoding_do_not_drift(identity_model, tmp_path, original):
    ffmpeg(tmp_path, "PICTURE -i a.wav -c:v mpeg4 clip.mp4")
    (tmp_path / "list").write_text("file clip.mp4\n" * 5)
    source = ffmpeg(tmp_path, "-f concat -i list -c copy in.mp4")
    assert enhance(identity_model, source, tmp_path / "out.mp4").exit_code == 0
    last = slice(17 * RATE, 19 * RATE)
    assert abs(lag(heard(source)[last], heard(tmp_path / "out.mp4")[last])) < 0.015 * RATE


def test_edit_list_still_hides_what_was_trimmed(identity_model, tmp_path, original):
    def shown(path):
        return run(*FFMPEG, "-i", path, "-an", "-f", "framecrc", "-").splitlines()

    ffmpeg(tmp_path, "PICTURE -i a.wav whole.mp4")
    source = ffmpeg(tmp_path, "-ss 1.32 -i whole.mp4 -c copy in.mp4")
    assert enhance(identity_model, source, tmp_path / "out.mp4").exit_code == 0
    assert shown(tmp_path / "out.mp4") == shown(source)
    assert lag(heard(source), heard(tmp_path / "out.mp4")) == 0


@pytest.fixture
def two_tracks(tmp_path, original):
    save(tmp_path / "b.wav", 3, 44100, 2)
    return ffmpeg(tmp_path, "PICTURE -i a.wav -i b.wav -map 0 -map 1 -map 2 -c:v mpeg4 -c:a pcm_s24le in.mov")


@pytest.mark.parametrize("picked", [[], [1], [2], [2, 1]])
@pytest.mark.parametrize("extension", ["mov", "mka"])
def test_picked_tracks_are_cleaned_and_the_others_copied(
    quieter_model, tmp_path, two_tracks, picked, extension
):
    options = [word for number in picked for word in ("--track", number)]
    target = tmp_path / f"out.{extension}"
    assert enhance(quieter_model, two_tracks, target, *options).exit_code == 0
    for number, name in ((1, "a.wav"), (2, "b.wav")):
        before, after = read(tmp_path / name), samples(target, number)
        if picked and number not in picked:
            assert np.array_equal(before, after)
        else:
            assert (after.shape, lag(before, after)) == (before.shape, 0)
            assert level_db(after) < level_db(before) - 5


def test_output_for_one_track_asks_which(identity_model, tmp_path, two_tracks):
    files = listing(tmp_path)
    for target, *options in (["out.wav"], ["out.mov", "--removed", tmp_path / "noise.wav"]):
        assert_refused(
            enhance(identity_model, two_tracks, tmp_path / target, *options), "--track", tmp_path, files
        )
    assert_refused(
        enhance(identity_model, two_tracks, tmp_path / "out.wav", "--track", 3), "no track 3", tmp_path, files
    )
    assert enhance(identity_model, two_tracks, tmp_path / "out.wav", "--track", 2).exit_code == 0
    assert snr_db(read(tmp_path / "b.wav"), read(tmp_path / "out.wav")) > 35


@pytest.mark.parametrize(("target", "reason"), [("out.webm", "h264 video"), ("out.mp4", "subrip subtitle")])
def test_stream_that_the_format_does_not_hold_is_not_dropped(
    identity_model, tmp_path, original, target, reason
):
    source = ffmpeg(tmp_path, "PICTURE -i a.wav -i words.srt -c:s srt in.mkv")
    files = listing(tmp_path)
    assert_refused(enhance(identity_model, source, tmp_path / target), reason, tmp_path, files)


def test_attachment_without_a_place_is_named(identity_model, tmp_path, original):
    source = ffmpeg(tmp_path, "PICTURE -i a.wav -attach words.srt -metadata:s:t mimetype=text/plain in.mkv")
    with pytest.warns(UserWarning, match="no place for attachment.*words.srt"):
        assert enhance(identity_model, source, tmp_path / "out.mp4").exit_code == 0


def test_track_that_cannot_be_decoded_is_named(identity_model, tmp_path, two_tracks):
    data = two_tracks.read_bytes()
    second = data.rindex(b"stsd")
    two_tracks.write_bytes(data[:second] + data[second:].replace(b"in24", b"what"))
    with pytest.warns(UserWarning, match="cannot be decoded"):
        assert enhance(identity_model, two_tracks, tmp_path / "out.mov").exit_code == 0
    assert [stream["codec_type"] for stream in probe(tmp_path / "out.mov")["streams"]] == ["video", "audio"]


def test_webm_takes_any_rate_as_opus(identity_model, tmp_path, original):
    source = ffmpeg(
        tmp_path, "PICTURE -i a.wav -c:v libvpx -deadline realtime -c:a libvorbis -ar 44100 in.webm"
    )
    assert enhance(identity_model, source, tmp_path / "out.webm").exit_code == 0
    assert abs(lag(heard(source), heard(tmp_path / "out.webm"))) <= 48
