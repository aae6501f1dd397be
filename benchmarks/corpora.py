"""Generates distinct text of any size, with the word frequencies of a real one."""

import json

import numpy as np

NEW_WORDS = 0.03  # or the vocabulary would stop growing, which flatters a cache of words
_BLOCK_WORDS = 1 << 20


def documents(sample, size, mean_words=400, spaced=True):
    """Unless `spaced`, the words are characters, as in Chinese."""
    words = np.array(sample.split() if spaced else [*"".join(sample.split())], object)
    chance = np.random.default_rng(size)
    while True:
        block = chance.choice(words, _BLOCK_WORDS)
        if spaced:
            new = np.flatnonzero(chance.random(len(block)) < NEW_WORDS)
            letters = chance.integers(ord("a"), ord("z") + 1, (len(new), 3), np.uint8)
            block[new] += letters.view("S3")[:, 0].astype(str).astype(object)
        block[chance.random(len(block)) < 0.02] += "\n\n"
        ends = (chance.geometric(1 / mean_words, len(block)) + 5).cumsum()
        for part in np.split(block, ends[ends < len(block)]):
            text = (" " * spaced).join(part).replace("\n ", "\n")
            yield text
            if (size := size - len(text.encode())) <= 0:
                return


def write_lines(folder, texts, files):
    folder.mkdir()
    opened = [(folder / f"{number}.jsonl").open("w") for number in range(files)]
    for number, text in enumerate(texts):
        opened[number % files].write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
    for file in opened:
        file.close()
    return folder


def write_texts(folder, texts):
    for number, text in enumerate(texts):
        (folder / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number // 1000}/{number}.txt").write_text(text)
    return folder
