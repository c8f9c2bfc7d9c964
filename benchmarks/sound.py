"""What the default settings do to unusual voices, a stereo image and the top band, beside DeepFilterNet3.

    python benchmarks/sound.py EVAL

EVAL holds voices/, with names such as laugh_1.flac, and the paired sets voicebank/ and fullband/.
"""

import sys
from collections import defaultdict
from pathlib import Path

import deepfilternet
import numpy as np
from scipy.signal import resample_poly
from signals import snr_db

# isort: split
from support import level_db, noise
from voices import RATE, at_level, band, held_note, lost_share, pink_noise, wandering_share, whispered

from diffbuf.evaluation.measures import top_band_snr
from diffbuf.files.pairing import find_pairs, find_recordings, paired_folders, read_mono
from diffbuf.runtime import Enhancer

WIDE = 48000
folder = Path(sys.argv[1])
sentences = [
    read_mono(p, RATE, 0, 3.5) for p in list(find_recordings(folder / "voicebank/clean").values())[1::8]
]
sentences = [band(sentence, 60, 7900, order=4) for sentence in sentences[:12]]
kinds = defaultdict(list)
for name, path in find_recordings(folder / "voices").items():
    kinds[name.partition("_")[0]].append(read_mono(path, RATE, 0, 5))
kinds["whisper"] += map(whispered, sentences[::2])
kinds["held note"] = [held_note(hz) for hz in (220, 330, 440, 660)]
kinds["laugh and sing at 8 kHz"] = [
    resample_poly(resample_poly(v, 1, 2), 2, 1) for v in kinds["laugh"] + kinds["sing"]
]
pairs = [
    [read_mono(p, WIDE) for p in (pair.clean, pair.noisy)]
    for pair in find_pairs(*paired_folders(folder / "fullband"))
]


def measure(enhance):
    row = {
        kind: f"{np.mean([lost_share(enhance, voice) for voice in group]):.1%}"
        for kind, group in kinds.items()
    }
    row["radio"] = f"{np.mean([lost_share(enhance, band(s, 300, 3000, order=8), 75) for s in sentences]):.1%}"

    moved = []
    for seed, voice in enumerate(sentences[::2]):
        room = [pink_noise(len(voice), level_db(voice) - 10, seed + side) for side in (0, 100)]
        moved.append(wandering_share(enhance(np.outer((1, 0.5), voice) + room, RATE), voice, (1, 0.5)))
    row["panned talker moves"] = f"{np.mean(moved):.1%}"

    before, after = np.array([[top_band_snr(c, x, WIDE) for x in (n, enhance(n, WIDE))] for c, n in pairs]).T
    row[f"top SNR, from {before.mean():.1f}"] = f"{after.mean():.1f} dB"
    row["top band harmed"] = str(np.sum(after < np.minimum(before, 20) - 3))

    whines, hisses, trebles = [], [], []
    for seed, (clean, _) in enumerate(pairs[::2]):
        clean = at_level(clean, -26)
        turning = np.exp(2j * np.pi * 12000 * np.arange(len(clean)) / WIDE)
        whines.append(
            -20 * np.log10(2 * abs(np.mean(enhance(clean + 0.01 * turning.real, WIDE) / turning)) / 0.01)
        )
        hissing = band(clean, 50, 7500, WIDE, 20) + noise(
            len(clean), seed, 10 ** (-(40, 50, 60)[seed % 3] / 20)
        )
        hisses.append(
            np.subtract(*(level_db(band(x, 9000, 23000, WIDE)) for x in (hissing, enhance(hissing, WIDE))))
        )
        trebles.append(snr_db(*(band(x, 8500, 23000, WIDE) for x in (clean, enhance(clean, WIDE)))))
    for name, values in {"whine falls": whines, "hiss falls": hisses, "clean treble SNR": trebles}.items():
        row[name] = f"{np.mean(values):.0f} ({min(values):.0f}) dB"
    return row


systems = {
    f"`{model}`, {'files' if offline else 'streams'}": Enhancer(
        model, "cpu", threads=1, offline=offline
    ).enhance
    for model in ("base", "small")
    for offline in (True, False)
}
systems |= {f"`live`, {ms} ms": Enhancer("live", "cpu", latency_ms=ms).enhance for ms in (48, 64)}
rows = {
    name: measure(enhance) for name, enhance in (systems | {"DeepFilterNet3": deepfilternet.enhance}).items()
}
print("| |", " | ".join(rows), "|\n" + "|---" * (len(rows) + 1) + "|")
for name in rows["DeepFilterNet3"]:
    print(f"| {name} |", " | ".join(row[name] for row in rows.values()), "|")
