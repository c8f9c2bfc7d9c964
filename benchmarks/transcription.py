"""Whisper's word errors on noisy speech, before and after cleaning with several attenuation limits.

    pip install transformers jiwer
    python benchmarks/transcription.py EVAL CORPUS

The references are model-labelled: whisper-small's transcripts of the clean files. whisper-base is scored.
"""

import sys
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import quality_sets
from scipy.stats import bootstrap
from transformers import pipeline
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from diffbuf.files.pairing import find_pairs, paired_folders, read_mono
from diffbuf.runtime import Enhancer

RATE = 16000
LIMITS_DB = (40, 20, 10)
normalise = BasicTextNormalizer()


def transcriber(name):
    recogniser = pipeline("automatic-speech-recognition", f"openai/{name}", device="cpu")
    options = {"language": "en", "num_beams": 1, "max_new_tokens": 48}
    return lambda audio: normalise(recogniser(audio, generate_kwargs=options)["text"]).strip()


def errors(reference, heard):
    """At most the reference's words, so that one runaway transcript does not decide a row."""
    result = jiwer.process_words(reference, heard)
    return min(result.substitutions + result.deletions + result.insertions, len(reference.split()))


eval_folder, corpus = map(Path, sys.argv[1:])
sets = {name: find_pairs(*paired_folders(eval_folder / name)) for name in ("voicebank", "impulsive")}
scratch = tempfile.TemporaryDirectory()
sets["matched"] = quality_sets.build("matched", sets["voicebank"], corpus, Path(scratch.name))
sets["voicebank"] = sets["voicebank"][::2]  # the sentences of "matched"
label = transcriber("whisper-small")
references = {
    path: label(read_mono(path, RATE)) for path in {p.clean for pairs in sets.values() for p in pairs}
}
transcribe, enhancer = transcriber("whisper-base"), Enhancer("base", "cpu", threads=1, offline=True)
pairs = [pair for group in sets.values() for pair in group]
words = np.array([len(references[pair.clean].split()) for pair in pairs])
in_set = [np.array([pair in group for pair in pairs]) for group in sets.values()]
print(
    "| Limit |",
    " | ".join(f"{n}, {words[rows].sum()} words" for n, rows in zip(sets, in_set, strict=True)),
    "| Change |",
)

before = None
for limit in ("input", *LIMITS_DB):
    signals = [read_mono(pair.noisy, RATE) for pair in pairs]
    if limit != "input":
        enhancer.max_attenuation_db = limit
        signals = enhancer.enhance_many(signals, [RATE] * len(signals))
    wrong = np.array(
        [errors(references[p.clean], transcribe(s)) for p, s in zip(pairs, signals, strict=True)]
    )
    before, change = wrong if before is None else before, ""
    if limit != "input":
        interval = bootstrap(
            (wrong - before, words),
            lambda more, of: more.sum() / of.sum(),
            paired=True,
            method="percentile",
            rng=0,
        ).confidence_interval
        change = f"{(wrong - before).sum() / words.sum():+.1%} ({interval.low:+.1%} to {interval.high:+.1%})"
    rates = " | ".join(f"{wrong[rows].sum() / words[rows].sum():.1%}" for rows in in_set)
    print(f"| {limit} | {rates} | {change} |", flush=True)
