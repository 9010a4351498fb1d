"""Which families are left out together. A family's close relatives never stay in its fit."""

from collections.abc import Iterable

SEALED = 0
"""The fold that took no part in any choice of features, network or training."""
FOLDS = range(5)

_RELATIVES = (
    "modular_table permutation_table",
    "algorithmic long_arithmetic sorting remainder",
    "noisy_digits overscaled_digits cluttered_digits tuned_digits",
    "characters_of_text words_of_text cloze source_code",
    "finite_machine group_words card_shuffle",
    "recall induction registers pointer_chase",
    "parity hidden_direction shortcut",
    "photo_regions photo_rotation tuned_photos",
    "tuned_articles tuned_word_order tuned_capitals",
    "trigram_language topics markov",
)
_KIN = {family: line.split()[0] for line in _RELATIVES for family in line.split()}


def is_public(family: str) -> bool:
    return family.startswith("deepobs")


def folds_of(families: Iterable[str]) -> dict[str, int]:
    """Deals the families into folds, in alphabetical order. The public curves are all sealed."""
    kin = {family: _KIN.get(family, family) for family in families}
    dealt = sorted({name for name in kin.values() if not is_public(name)})
    return {
        family: SEALED if is_public(family) else (dealt.index(name) + 1) % len(FOLDS)
        for family, name in kin.items()
    }
