"""Files as people save them keep their rate, channels, length, alignment, sample format and tags."""

import os
import subprocess
import sys
from dataclasses import replace

import av
import numpy as np
import pytest
import soundfile
from file_support import (
    FFMPEG,
    command,
    decode,
    enhance,
    ffmpeg,
    listing,
    needs_tools,
    probe,
    read,
    run,
    samples,
    save,
    voice,
)
from support import snr_db

from diffbuf.files import wav, writing
from diffbuf.files.formats import FORMATS
from diffbuf.files.metadata import read_tags
from diffbuf.files.reading import open_recording

PCM = ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")


@pytest.fixture
def original(tmp_path):
    return save(tmp_path / "original.wav", 1.5, 48000, 2)


def write(path, audio, source):
    """Write one block of (channels, frames) as if it had been cleaned from ``source``."""
    with open_recording(source) as recording:
        writing.write_tracks(path, path, [replace(recording, blocks=iter([audio]))])


def describe(path):
    info = soundfile.info(path)
    return info.format, info.subtype, info.samplerate, info.channels, info.frames


@pytest.mark.parametrize(
    ("name", "container", "subtype"),
    [
        *(("a.wav", "WAV", subtype) for subtype in ("PCM_U8", *PCM)),
        ("a.wav", "WAVEX", "PCM_24"),
        ("a.wav", "RF64", "FLOAT"),
        ("A.WAV", "WAV", "PCM_16"),
        *(("a.flac", "FLAC", subtype) for subtype in ("PCM_16", "PCM_24")),
        *(("a.aif", "AIFF", subtype) for subtype in ("PCM_S8", "PCM_24", "FLOAT")),
        ("a.caf", "CAF", "PCM_16"),
        ("a.au", "AU", "ULAW"),
        ("a.w64", "W64", "PCM_16"),
        ("a.ogg", "OGG", "VORBIS"),
        ("a.ogg", "OGG", "OPUS"),
        ("a.opus", "OGG", "OPUS"),
        ("a.mp3", "MP3", "MPEG_LAYER_III"),
    ],
)
def test_format_is_kept(identity_model, tmp_path, name, container, subtype):
    source = save(tmp_path / "in" / name, 0.7001, 16000, 2, format=container, subtype=subtype)
    assert enhance(identity_model, source, tmp_path / name).exit_code == 0
    assert describe(tmp_path / name) == describe(source)
    assert snr_db(read(source), read(tmp_path / name)) > (12 if container in ("OGG", "MP3") else 60)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (11025, 1), (44100, 2), (96000, 6), (48000, 10)])
@pytest.mark.parametrize("frames", [1, 2, 6, 12345])
def test_any_rate_and_length_stays_aligned(identity_model, tmp_path, rate, channels, frames):
    source = save(tmp_path / "in.wav", frames / rate, rate, channels, subtype="FLOAT")
    assert enhance(identity_model, source, tmp_path / "out.wav").exit_code == 0
    assert describe(tmp_path / "out.wav") == describe(source)
    assert frames < 100 or snr_db(read(source), read(tmp_path / "out.wav")) > 35


@pytest.mark.parametrize(
    ("subtype", "target", "expected"),
    [
        ("FLOAT", "a.flac", "PCM_24"),
        ("PCM_32", "a.flac", "PCM_24"),
        ("PCM_U8", "a.flac", "PCM_16"),
        ("PCM_U8", "a.aiff", "PCM_S8"),
        ("ULAW", "a.flac", "PCM_16"),
        ("IMA_ADPCM", "a.wav", "PCM_16"),
        ("PCM_24", "a.aiff", "PCM_24"),
    ],
)
def test_another_container_gets_the_nearest_sample_format(
    identity_model, tmp_path, subtype, target, expected
):
    source = save(tmp_path / "in.wav", subtype=subtype)
    assert enhance(identity_model, source, tmp_path / target).exit_code == 0
    assert soundfile.info(tmp_path / target).subtype == expected
    assert snr_db(read(source), read(tmp_path / target)) > 60


@needs_tools
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("extensible.wav", "-c:a pcm_s24le"),
        ("rf64.wav", "-rf64 always"),
        ("broadcast.wav", "-write_bext 1 -write_peak on"),
        ("vbr.mp3", "-q:a 2"),
        ("cbr.mp3", "-b:a 192k"),
        ("voice.opus", "-b:a 160k"),
        ("memo.m4a", "-b:a 256k"),
        ("web.m4a", "-b:a 256k -movflags faststart"),
        ("lossless.m4a", "-c:a alac"),
        ("browser.webm", "-b:a 160k"),
        ("really-mp3.wav", "-f mp3 -q:a 2"),
        ("really-wav.mp3", "-f wav"),
        ("no-extension", "-f flac"),
    ],
)
def test_ffmpeg_files_keep_length_and_alignment(identity_model, tmp_path, original, name, options):
    run(*FFMPEG, "-i", original, *options.split(), tmp_path / name)
    assert enhance(identity_model, tmp_path / name, tmp_path / "out.wav").exit_code == 0
    assert describe(tmp_path / "out.wav")[2:] == describe(original)[2:]
    assert snr_db(read(original), read(tmp_path / "out.wav")) > 15


@needs_tools
@pytest.mark.parametrize(
    "line",
    [
        *(
            f"ffmpeg -i original.wav -f {name} -"
            for name in ("wav", "wav -rf64 always", "flac", "au", "aiff")
        ),
        *(f"sox --ignore-length original.wav -t {name} -" for name in ("wav", "flac", "aiff")),
    ],
)
def test_file_saved_from_a_pipe_is_read_to_its_end(identity_model, tmp_path, original, line):
    source = tmp_path / "in"
    source.write_bytes(run(*line.split(), cwd=tmp_path))
    assert enhance(identity_model, source, tmp_path / "out.wav").exit_code == 0
    assert describe(tmp_path / "out.wav") == describe(original)
    assert snr_db(read(original), read(tmp_path / "out.wav")) > 35


@pytest.mark.parametrize(
    ("riff_size", "data_size"),
    [(36, 0), (0, 0), (0x7FFFF024, 0x7FFFF000), (0xFFFFFFFF, 0xFFFFFFFF), (288044, 288000)],
    ids=["unfinished", "zeros", "sox", "ffmpeg", "header counted too"],
)
def test_false_wav_sizes(identity_model, tmp_path, original, riff_size, data_size):
    data = bytearray(original.read_bytes())
    data[4:8], data[40:44] = riff_size.to_bytes(4, "little"), data_size.to_bytes(4, "little")
    (tmp_path / "in.wav").write_bytes(data)
    assert enhance(identity_model, tmp_path / "in.wav", tmp_path / "out.wav").exit_code == 0
    assert describe(tmp_path / "out.wav") == describe(original)


@needs_tools
def test_mp3_without_a_length_is_read_to_its_end(identity_model, tmp_path):
    # A loud start makes the first frames large, and a length guessed from them far too short.
    noise = np.random.default_rng(0).normal(0, 0.1, 22050)
    soundfile.write(tmp_path / "a.wav", np.concatenate([noise, np.zeros(5 * 44100)]), 44100)
    run(*FFMPEG, "-i", tmp_path / "a.wav", "-q:a", 2, "-write_xing", 0, tmp_path / "in.mp3")
    assert enhance(identity_model, tmp_path / "in.mp3", tmp_path / "out.wav").exit_code == 0
    assert len(read(tmp_path / "out.wav")) == len(decode(tmp_path / "in.mp3", 1))


@pytest.mark.parametrize("extension", ["mp3", "m4a", "flac", "ogg", "wav"])
def test_tags_outside_ascii(identity_model, tmp_path, extension):
    tags = {"title": "Grüße 会議, with more than the thirty letters of ID3v1", "artist": "Zoë"}
    with soundfile.SoundFile(tmp_path / "in.flac", "w", 16000, 1) as file:
        file.title, file.artist = tags.values()
        file.write(voice())
    assert enhance(identity_model, tmp_path / "in.flac", tmp_path / f"out.{extension}").exit_code == 0
    with open_recording(tmp_path / f"out.{extension}") as result:
        assert read_tags(result) == tags


@needs_tools
@pytest.mark.parametrize(("codec", "bits"), [("aac", "fltp"), ("alac", "s16p"), ("alac", "s32p")])
def test_m4a_keeps_its_codec_and_length(identity_model, tmp_path, codec, bits):
    original = save(tmp_path / "a.wav", 1.2345, 44100)
    run(*FFMPEG, "-i", original, "-c:a", codec, "-sample_fmt", bits, tmp_path / "in.m4a")
    assert enhance(identity_model, tmp_path / "in.m4a", tmp_path / "out.m4a").exit_code == 0
    with av.open(tmp_path / "in.m4a") as source, av.open(tmp_path / "out.m4a") as target:
        before, after = source.streams.audio[0], target.streams.audio[0]
        found = after.codec_context
        assert (found.name, found.format.name, found.rate, found.channels) == (codec, bits, 44100, 1)
        assert after.duration == before.duration


@pytest.mark.parametrize("extension", ["wav", "mp3", "m4a"])
@pytest.mark.parametrize("stem", ["Grüße 会議 🎤", "take: 1 %d $x", "pipe:0", os.fsdecode(b"caf\xe9")])
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse some of these names")
def test_odd_names(identity_model, tmp_path, monkeypatch, stem, extension):
    monkeypatch.chdir(tmp_path)
    name = f"{stem}.{extension}"
    assert enhance(identity_model, save(tmp_path / "a.wav", 0.5), name).exit_code == 0
    (tmp_path / "out").mkdir()
    assert enhance(identity_model, name, "out").exit_code == 0
    assert listing(tmp_path / "out") == [name]


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "ULAW"])
def test_integers_saturate_with_a_warning(tmp_path, subtype):
    audio = np.linspace(-3, 3, 4000, dtype=np.float32)
    with pytest.warns(UserWarning, match=r"266\d samples were clipped"):
        write(tmp_path / "a.wav", audio[None], save(tmp_path / "in.wav", subtype=subtype))
    tolerance = {"PCM_U8": 2**-7, "ULAW": 0.03}.get(subtype, 2**-15)
    assert np.abs(read(tmp_path / "a.wav")[:, 0] - audio.clip(-1, 1)).max() <= tolerance


def test_overloaded_input(identity_model, tmp_path):
    loud = 6 * voice()
    soundfile.write(tmp_path / "in.wav", loud, 16000, "FLOAT")
    assert enhance(identity_model, tmp_path / "in.wav", tmp_path / "out.wav").exit_code == 0
    assert snr_db(loud, read(tmp_path / "out.wav")) > 60
    with pytest.warns(UserWarning, match="clipped"):
        assert enhance(identity_model, tmp_path / "in.wav", tmp_path / "out.flac").exit_code == 0
    assert snr_db(loud.clip(-1, 1), read(tmp_path / "out.flac")) > 60


def test_past_4_gb_wav_becomes_rf64_and_aiff_is_refused(identity_model, tmp_path, monkeypatch):
    for module in (wav, writing):
        monkeypatch.setattr(module, "MAX_32_BIT_BYTES", 10_000)
    source = save(tmp_path / "in.flac")
    assert enhance(identity_model, source, tmp_path / "out.wav").exit_code == 0
    assert describe(tmp_path / "out.wav") == ("RF64", "PCM_16", 16000, 1, 16000)
    assert snr_db(read(source), read(tmp_path / "out.wav")) > 60
    assert "ends at 4 GB" in enhance(identity_model, source, tmp_path / "out.aiff").stderr
    assert listing(tmp_path) == ["in.flac", "out.wav"]


@needs_tools
@pytest.mark.parametrize("extension", ["wav", "aiff", "opus", "ogg"])
def test_huge_tag_does_not_break_the_file(identity_model, tmp_path, original, extension):
    source = ffmpeg(
        tmp_path, f"-i original.wav -metadata title=Talk -metadata comment={'a' * 100_000} in.flac"
    )
    target = tmp_path / f"a.{extension}"
    assert enhance(identity_model, source, target).exit_code == 0
    with soundfile.SoundFile(target) as file, open_recording(target) as result:
        assert (file.frames, file.title) == (72000, "Talk")
        assert "a" * 100_000 in read_tags(result).values()


@pytest.mark.parametrize("extension", ["mp3", "m4a", "ogg", "opus", "mp4", "w64", "aiff", "caf", "flac"])
@pytest.mark.parametrize("rate", [16000, 48000])
def test_output_has_the_exact_length_wherever_it_ends_in_a_packet(tmp_path, extension, rate):
    path, source = tmp_path / f"a.{extension}", save(tmp_path / "in.wav", 0.1, rate, subtype="PCM_24")
    for frames in (100, 5760, 5761, 5806, 5807, 6144, 6145, 6500):
        write(path, voice(frames / rate, rate).T, source)
        assert len(samples(path)) == frames
        assert extension in ("m4a", "mp4") or soundfile.info(path).frames == frames


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (32000, 2), (44100, 2), (48000, 1), (48000, 2)])
@pytest.mark.parametrize("frames", [1, 47, 48, 100_000])
def test_mp3_is_whole_however_much_its_encoder_holds_back(identity_model, tmp_path, rate, channels, frames):
    source = save(tmp_path / "in.wav", frames / rate, rate, channels)
    assert enhance(identity_model, source, tmp_path / "out.mp3").exit_code == 0
    assert soundfile.info(tmp_path / "out.mp3").frames == frames
    assert frames < 100 or snr_db(read(source)[-5000:], read(tmp_path / "out.mp3")[-5000:]) > 15


@needs_tools
@pytest.mark.parametrize("layout", ["3.0", "2.1", "quad", "5.1", "5.1(side)", "7.1"])
@pytest.mark.parametrize("extension", ["wav", "flac", "caf", "ogg", "opus", "m4a", "mov", "mkv", "webm"])
def test_each_speaker_stays_in_its_place(identity_model, tmp_path, layout, extension):
    channels = av.AudioLayout(layout).nb_channels
    tones = 0.2 * np.sin(2 * np.pi * np.outer(np.arange(24000) / 48000, 50 + 10 * np.arange(channels)))
    tones.astype("<f4").tofile(tmp_path / "raw")
    source = ffmpeg(tmp_path, f"-f f32le -ar 48000 -channel_layout {layout} -i raw in.wav")
    target = tmp_path / f"out.{extension}"
    assert enhance(identity_model, source, target).exit_code == 0
    assert snr_db(tones[:20000], decode(target, channels)[:20000]) > 15
    if extension in ("wav", "flac", "mov"):
        assert probe(target)["streams"][0]["channel_layout"] == layout


@pytest.mark.parametrize("channels", [3, 6, 8])
@pytest.mark.parametrize("extension", ["m4a", "opus", "ogg", "mov"])
def test_no_microphone_of_many_is_taken_for_a_subwoofer(identity_model, tmp_path, channels, extension):
    source = save(tmp_path / "in.wav", 0.5, 48000, channels)
    result = enhance(identity_model, source, target := tmp_path / f"out.{extension}")
    if (extension, channels) == ("ogg", 6):
        assert "does not hold 6-channel" in result.stderr
    else:
        assert min(map(snr_db, read(source)[4000:].T, samples(target)[4000:].T)) > 6


@pytest.mark.parametrize("extension", FORMATS)
def test_every_format_is_written_and_read_back(identity_model, tmp_path, original, extension):
    target = tmp_path / f"out{extension}"
    assert enhance(identity_model, original, target).exit_code == 0
    assert snr_db(read(original), samples(target)) > 12


def test_vorbis_takes_a_huge_block(tmp_path):
    write(tmp_path / "a.ogg", np.zeros((1, 2**21 + 1), np.float32), save(tmp_path / "in.wav"))
    assert soundfile.info(tmp_path / "a.ogg").frames == 2**21 + 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit")
def test_vorbis_on_a_small_stack(identity_model, tmp_path):
    words = command(identity_model, save(tmp_path / "in.wav", 11, 48000), tmp_path / "out.ogg")
    subprocess.run(["sh", "-c", 'ulimit -s 1024 && exec "$@"', "sh", *words], check=True)
    assert soundfile.info(tmp_path / "out.ogg").frames == 11 * 48000
