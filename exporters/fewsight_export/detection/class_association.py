"""Assign a distinct base class to each novel class, for FADI's association step."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from fewsight.core.errors import FewsightError
from fewsight_export.detection.dataset import resolve_class_names
from fewsight_export.detection.wordnet import load_wordnet

_WORDNET_REMEDY = "install it (Debian: apt install wordnet-base), or set WNSEARCHDIR to its directory"

log = logging.getLogger("fewsight.training")


class ClassAssociation(NamedTuple):
    """A novel class, its base class, and the reason for the choice as text for the log."""

    novel_class: str
    base_class: str
    reason: str


@dataclass(frozen=True)
class AssociationOptions:
    """The user's overrides of the automatic class association.

    Attributes:
        explicit_pairs: Novel class name to base class name (`--pair`).
        synsets: Class name to WordNet synset name (`--synset`).
        visual_only: Skip WordNet, and use only visual similarity (`--by-looks`).
    """

    explicit_pairs: Mapping[str, str] = field(default_factory=dict)
    synsets: Mapping[str, str] = field(default_factory=dict)
    visual_only: bool = False


def associate_classes(
    base_classes: Sequence[str], novel_classes: Sequence[str], visual_similarity: Tensor, options: AssociationOptions
) -> list[ClassAssociation]:
    """Return one association per novel class: explicit pairs first, then greedily by semantic and visual similarity.

    `visual_similarity` has shape (len(novel_classes), len(base_classes)).
    """
    if len(novel_classes) > len(base_classes):
        raise FewsightError(
            "each novel class needs a distinct base class, "
            f"but there are {len(novel_classes)} novel and {len(base_classes)} base classes"
        )
    explicit_scores = dict.fromkeys(_resolve_explicit_pairs(base_classes, novel_classes, options.explicit_pairs), 0.0)
    semantic_scores = (
        {} if options.visual_only else _compute_semantic_scores(base_classes, novel_classes, options.synsets)
    )
    visual_scores = {
        ClassAssociation(novel_class, base_class, f"visual similarity {similarity:.2f}"): similarity
        for novel_class, row in zip(novel_classes, visual_similarity.tolist(), strict=True)
        for base_class, similarity in zip(base_classes, row, strict=True)
    }
    associations: dict[str, ClassAssociation] = {}
    for scores in (explicit_scores, semantic_scores, visual_scores):
        for candidate in sorted(scores, key=scores.__getitem__, reverse=True):
            if all(candidate.base_class != association.base_class for association in associations.values()):
                associations.setdefault(candidate.novel_class, candidate)
    return [associations[name] for name in novel_classes]


def _resolve_explicit_pairs(
    base_classes: Sequence[str], novel_classes: Sequence[str], pairs: Mapping[str, str]
) -> list[ClassAssociation]:
    paired_base_classes = resolve_class_names(pairs.values(), base_classes, "--pair")
    if len(paired_base_classes) < len(pairs):
        raise FewsightError("--pair assigns one base class to two novel classes; each needs a distinct base class")
    return [
        ClassAssociation(resolve_class_names([novel_name], novel_classes, "--pair")[0], base_class, "set by --pair")
        for novel_name, base_class in zip(pairs, paired_base_classes, strict=True)
    ]


def _compute_semantic_scores(
    base_classes: Sequence[str], novel_classes: Sequence[str], synset_names: Mapping[str, str]
) -> dict[ClassAssociation, float]:
    """Return the Lin similarity of each (novel, base) pair whose classes both have a WordNet noun synset."""
    wordnet = load_wordnet()
    if wordnet is None:
        if synset_names:
            raise FewsightError(f"--synset needs WordNet; {_WORDNET_REMEDY}")
        log.warning("associating classes by visual similarity, because WordNet is missing; %s", _WORDNET_REMEDY)
        return {}
    class_names = [*base_classes, *novel_classes]
    synsets = {name: wordnet.find_first_noun_synset(name) for name in class_names}
    for requested_name, synset_name in synset_names.items():
        (class_name,) = resolve_class_names([requested_name], class_names, "--synset")
        synsets[class_name] = wordnet.get_noun_synset(synset_name)
    scores = {}
    for novel_class in novel_classes:
        for base_class in base_classes:
            if (novel_synset := synsets[novel_class]) and (base_synset := synsets[base_class]):
                similarity = wordnet.compute_lin_similarity(novel_synset, base_synset)
                reason = f"Lin similarity {similarity:.2f} between {novel_synset.name()} and {base_synset.name()}"
                scores[ClassAssociation(novel_class, base_class, reason)] = similarity
    return scores
