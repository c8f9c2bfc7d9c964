"""All the audio of a file comes out, at its place in time, or the file is refused."""

import os
import shlex
import subprocess

import numpy as np
import pytest
import soundfile
from file_support import decode, enhance, ffmpeg, lag, needs_tools, read, samples, save
from support import level_db, snr_db

from diffbuf.files import timeline
from diffbuf.files.excerpts import duration, own_sample_rate, read_mono
from diffbuf.files.pairing import find_recordings

pytestmark = needs_tools
RATE = 48000
WITH_GAP = "-af \"aselect='not(between(t,1,2))'\""


@pytest.fixture
def original(tmp_path):
    return read(save(tmp_path / "a.wav", 4, RATE))


@pytest.mark.parametrize(
    "options",
    [
        *(f"in.{name}" for name in ("ac3", "eac3", "wv", "tta", "aac", "mp2", "wma", "voc", "ts", "nut")),
        "-c:a libmp3lame in.wav",
        "-c:a adpcm_ms in.wav",
        "-c:a alac in.caf",
        "PICTURE -c:v mpeg4 -c:a pcm_s16le in.avi",
        "PICTURE in.mxf",
        "PICTURE in.mpg",
    ],
)
def test_what_ffmpeg_decodes_is_read(tmp_path, original, options):
    audio = samples(ffmpeg(tmp_path, f"-i a.wav {options}"))
    assert len(audio) == pytest.approx(len(original), abs=2500)
    assert abs(lag(original, audio)) < 2500


@pytest.mark.parametrize("kind", ["WAV", "WAVEX", "RF64", "AIFF", "W64", "CAF"])
@pytest.mark.parametrize("header_frames", [0, 4800])
@pytest.mark.parametrize("rest", [b"", b"\1"], ids=["", "half a sample"])
def test_file_of_a_killed_recorder(tmp_path, original, kind, header_frames, rest):
    path = tmp_path / "in"
    soundfile.write(path, original[:header_frames], RATE, "PCM_16", format=kind)
    order = ">" if kind in ("AIFF", "CAF") else "<"
    with path.open("ab") as file:
        file.write((original[header_frames:] * 32768).astype(f"{order}i2").tobytes() + rest)
    assert snr_db(original, samples(path)) > 80
    assert duration(path) == 4


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.parametrize("tail", [b"TAG" + bytes(125), bytes(100)], ids=["ID3v1", "padding"])
def test_what_follows_a_whole_file_is_not_audio(tmp_path, original, extension, tail):
    with ffmpeg(tmp_path, f"-i a.wav in.{extension}").open("ab") as file:
        file.write(tail)
    assert len(samples(tmp_path / f"in.{extension}")) == len(original)


@pytest.mark.parametrize("extension", ["wav", "aiff", "w64", "flac", "ogg", "opus", "mp3", "m4a", "webm"])
@pytest.mark.parametrize("second", ["", "-ac 2", "-ar 24000"])
@pytest.mark.parametrize("order", [1, -1])
def test_joined_files(tmp_path, original, extension, second, order):
    parts = [
        ffmpeg(tmp_path, f"-i a.wav {options} {n}.{extension}") for n, options in enumerate(["", second])
    ]
    (path := tmp_path / "joined").write_bytes(b"".join(part.read_bytes() for part in parts[::order]))
    audio = samples(path)
    slack = 200 if extension == "webm" else 0  # it states its padding for 48 kHz only
    assert audio.shape == (pytest.approx(8 * RATE, abs=slack), 2 if second == "-ac 2" else 1)
    for half in np.array_split(audio, 2):
        assert lag(original, half) == pytest.approx(0, abs=slack)
        assert level_db(half) == pytest.approx(level_db(original), abs=3.5 if second else 0.6)
    assert duration(path) == pytest.approx(8, abs=0.005)


def test_mp3_without_a_length_joined_to_another(tmp_path, original):
    parts = [ffmpeg(tmp_path, "-i a.wav -write_xing 0 1.mp3"), ffmpeg(tmp_path, "-i a.wav -ac 2 2.mp3")]
    (path := tmp_path / "joined.mp3").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert samples(path).shape == (sum(len(samples(part)) for part in parts), 2)


@pytest.mark.filterwarnings("ignore:.*stereo is mixed down to mono")
def test_change_of_rate_and_channels_within_a_stream(tmp_path, original):
    parts = [ffmpeg(tmp_path, "-i a.wav -ar 24000 1.aac"), ffmpeg(tmp_path, "-i a.wav -ac 2 2.aac")]
    (path := tmp_path / "joined.aac").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert len(samples(path)) / own_sample_rate(path) == pytest.approx(8.1, abs=0.05)


@pytest.mark.parametrize("extension", ["ogg", "opus", "flac", "mp3"])
def test_file_cut_without_encoding_keeps_all_it_holds(tmp_path, original, extension):
    ffmpeg(tmp_path, f"-i a.wav whole.{extension}")
    cut = ffmpeg(tmp_path, f"-ss 1.3 -i whole.{extension} -c copy cut.{extension}")
    assert snr_db(decode(cut, 1), samples(cut)) > 40


def test_flac_with_its_end_cut_off_between_frames(tmp_path, original):
    ffmpeg(tmp_path, "-i a.wav whole.flac")
    with pytest.warns(UserWarning, match="less audio than its header says"):
        assert len(samples(ffmpeg(tmp_path, "-i whole.flac -t 2 -c copy cut.flac"))) >= 2 * RATE


@pytest.mark.parametrize("name", ["in.webm", "in.m4a", "in.ogg", "in.opus", "-c:a flac in.mka", "in.ts"])
def test_gap_is_silent_and_later_speech_stays_in_place(tmp_path, original, name):
    with pytest.warns(UserWarning, match="gaps"):
        audio = samples(ffmpeg(tmp_path, f"-i a.wav {WITH_GAP} {name}"))
    delay = lag(original[:RATE], audio[:RATE])  # of the encoder, where the format does not state it
    assert len(audio) == pytest.approx(len(original), abs=2 * delay + 24)
    assert not audio[round(1.2 * RATE) : round(1.9 * RATE)].any()
    assert lag(original[-RATE:], audio[3 * RATE :]) == pytest.approx(delay, abs=24)


def test_jittering_stamps_add_no_silence(tmp_path, original):
    jitter = "-af asetnsamples=2400,asetpts='PTS+0.02/TB*not(mod(N/2400+1\\,7))'"
    audio = samples(ffmpeg(tmp_path, f"-i a.wav {jitter} -c:a pcm_s16le in.mka"))
    assert np.array_equal(audio, original)


def test_absurd_gap_is_refused(tmp_path, original):
    path = ffmpeg(tmp_path, "-i a.wav -af asetpts='PTS+gt(T\\,2)*7200/TB' -c:a flac in.mka")
    with pytest.raises(ValueError, match="jump by 7,200"):
        samples(path)


@pytest.mark.parametrize("name", ["PICTURE -c:v mpeg4 in.mp4", "PICTURE -c:a flac in.mkv", "in.m4a"])
def test_start_offset_is_kept(tmp_path, original, name):
    audio = samples(ffmpeg(tmp_path, f"-itsoffset 0.5 -i a.wav {name}"))
    assert lag(original, audio) == pytest.approx(RATE / 2, abs=48)


def test_damage_inside_a_lossless_file_is_refused(tmp_path, original):
    with ffmpeg(tmp_path, "-i a.wav in.flac").open("rb+") as file:
        file.seek(40_000)
        file.write(b"damage")
    with pytest.raises(ValueError, match="damaged"):
        samples(tmp_path / "in.flac")


@pytest.mark.parametrize("name", ["in.wav", "in.flac", "in.ogg", "PICTURE -movflags faststart in.mp4"])
def test_truncated_file_is_rescued_by_the_command_in_its_refusal(identity_model, tmp_path, original, name):
    made = ffmpeg(tmp_path, f"-i a.wav {name}")
    source = made.rename(tmp_path / f'-it\'s $(touch x); "a" b{made.suffix}')
    os.truncate(source, source.stat().st_size * 7 // 10)
    line = enhance(identity_model, source, tmp_path / "out.wav").stderr.partition("run: ")[2]
    subprocess.run(line, shell=True, check=True, cwd=tmp_path, capture_output=True)
    assert not (tmp_path / "x").exists()
    assert enhance(identity_model, shlex.split(line)[-1], tmp_path / f"out{made.suffix}").exit_code == 0
    assert 1.5 < duration(tmp_path / f"out{made.suffix}") < 3.5


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    save(folder / "a.wav", 45, 16000)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        *(f"b.{name}" for name in ("wav", "flac", "ogg", "opus", "mp3", "m4a", "aac", "ts")),
        "-q:a 5 -write_xing 0 no_header.mp3",
        "-seekable 0 no_length.flac",
        "-seekable 0 no_length.wav",
    ],
)
def test_training_reads_as_enhance_does_and_only_what_it_needs(long_folder, monkeypatch, options):
    path = ffmpeg(long_folder, f"-i a.wav {options}")
    whole, rate = samples(path)[:, 0], own_sample_rate(path)
    assert rate == 16000
    assert duration(path) == pytest.approx(len(whole) / rate, abs=1e-4)
    assert np.array_equal(read_mono(path, rate), whole)

    decoded, decode = [], timeline._decode
    monkeypatch.setattr(
        timeline, "_decode", lambda *a: (decoded.append(f.samples / f.rate) or f for f in decode(*a))
    )
    for start in (0.5, 21.25, 43):
        decoded.clear()
        expected = whole[round(start * rate) :][: 3 * rate]
        assert snr_db(expected, read_mono(path, rate, start, 3)) > 20
        assert sum(decoded) < 20
    assert not len(read_mono(path, rate, 50, 3))


def test_stretch_across_joined_files(tmp_path, original):
    part = ffmpeg(tmp_path, "-i a.wav a.flac").read_bytes()
    (path := tmp_path / "joined.flac").write_bytes(3 * part)
    assert snr_db(np.tile(original[:, 0], 3)[7 * RATE : 9 * RATE], read_mono(path, RATE, 7, 2)) > 80


def test_corpus_is_searched_without_circles_and_what_is_left_out_is_named(tmp_path, original):
    for line in ("-i a.wav b.m4a", "-i a.wav c.wv", "PICTURE -i a.wav a.mp4", "PICTURE silent.mp4"):
        ffmpeg(tmp_path, line)
    (tmp_path / "notes.txt").write_text("no audio")
    (tmp_path / "deep").mkdir()
    for name in ("one", "two"):
        (tmp_path / "deep" / name).symlink_to("..")
    with pytest.warns(UserWarning, match="Left out") as warned:
        found = find_recordings(tmp_path)
    assert {name: path.name for name, path in found.items()} == {"a": "a.wav", "b": "b.m4a", "c": "c.wv"}
    for name in ("a.mp4", "silent.mp4", "notes.txt"):
        assert any(name in str(warning.message) for warning in warned)


def test_training_refuses_to_pick_one_of_several_tracks(tmp_path, original):
    with pytest.raises(ValueError, match="several audio tracks"):
        duration(ffmpeg(tmp_path, "-i a.wav -map 0 -map 0 in.mka"))
