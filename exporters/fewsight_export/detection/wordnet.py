"""Lin similarity between nouns, with NLTK, on Princeton WordNet 3 as Debian's `wordnet-base` packages it."""

import contextlib
import functools
import io
import json
import os
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import nltk
from nltk.corpus.reader.wordnet import NOUN, Synset, WordNetCorpusReader, WordNetError

from fewsight.core.errors import FewsightError
from fewsight.inference.model_store import compute_file_digest
from fewsight.utils.cache_paths import get_cache_directory
from fewsight.utils.filesystem import write_atomically

_DEFAULT_DIRECTORY = "/usr/share/wordnet"
_LEXICOGRAPHER_FILE_COUNT = 45
_TOTAL_COUNT_KEY = 0  # Where NLTK's information content tables store the total count.


class WordNetReader(WordNetCorpusReader):
    """Reads a system installation of WordNet, with no NLTK data download."""

    def open(self, file: str) -> Any:
        if file == "lexnames":  # Debian omits this file. NLTK requires it, but the names are unused here.
            return io.StringIO("".join(f"{index} unnamed 0\n" for index in range(_LEXICOGRAPHER_FILE_COUNT)))
        return super().open(file)

    def map_wn(self, version: str = "wordnet") -> None:
        """Skip NLTK's multilingual synset mapping, which needs its downloaded copy of WordNet."""

    def find_first_noun_synset(self, class_name: str) -> Synset | None:
        """Return the first noun sense of `class_name`, or None if WordNet has none."""
        return next(iter(self.synsets("_".join(class_name.replace("-", " ").split()), NOUN)), None)

    def get_noun_synset(self, synset_name: str) -> Synset:
        """Return the synset with a name such as `cake.n.03`; the error for an invalid name lists the word's senses."""
        try:
            synset = self.synset(synset_name)
        except (WordNetError, LookupError, ValueError):
            synset = None
        if synset is None or synset.pos() != NOUN:
            word = synset_name.partition(".")[0]
            senses = "".join(f"\n  {sense.name()}: {sense.definition()}" for sense in self.synsets(word, NOUN))
            raise FewsightError(f"{synset_name!r} is not a noun synset, such as cake.n.03{senses}")
        return synset

    def compute_lin_similarity(self, first_synset: Synset, second_synset: Synset) -> float:
        return first_synset.lin_similarity(second_synset, {NOUN: self._noun_frequencies})

    @functools.cached_property
    def _noun_frequencies(self) -> dict[int, int]:
        """Synset offset to the add-one smoothed corpus count of that synset and all its hyponyms; cached on disk."""
        cache_path = get_cache_directory("wordnet") / f"{compute_file_digest(Path(self.root, 'data.noun'))}.json"
        with contextlib.suppress(OSError, ValueError, TypeError):  # The cache file is missing or corrupt.
            return dict(json.loads(cache_path.read_bytes()))
        with self.open("cntlist.rev") as file:  # NLTK would search this file once for each of 146,000 lemmas.
            lemma_counts = {key: int(count) for key, _, count in map(str.split, file.read().splitlines())}

        @functools.cache
        def collect_ancestor_offsets(synset: Synset) -> frozenset[int]:
            parents = synset.hypernyms() + synset.instance_hypernyms()
            return frozenset([_TOTAL_COUNT_KEY, synset.offset()]).union(*map(collect_ancestor_offsets, parents))

        frequencies: Counter[int] = Counter()
        for synset in self.all_synsets(NOUN):
            smoothed_count = 1 + sum(lemma_counts.get(lemma.key(), 0) for lemma in synset.lemmas())
            frequencies.update(dict.fromkeys(collect_ancestor_offsets(synset), smoothed_count))
        write_atomically(cache_path, json.dumps(list(frequencies.items())).encode())
        return dict(frequencies)


@functools.cache
def load_wordnet() -> WordNetReader | None:
    """Open WordNet in WNSEARCHDIR (its standard environment variable) or Debian's directory; None if it is absent."""
    directory = os.environ.get("WNSEARCHDIR") or _DEFAULT_DIRECTORY
    if not Path(directory, "data.noun").is_file():
        return None
    nltk.data.path.append(directory)  # NLTK reads only from the directories in this list.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The multilingual functions")
        return WordNetReader(directory, None)
