"""Generated diagnostic sets. Solved cases open each prompt, to show a base model the form."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .examples import Problem

CHANCE = {"deduction": 0.5}
"""Where a guess can beat the commonest answer: a deduction's prompt offers two properties."""

_SIZE = 200
_NOUNS = [
    "author",
    "baker",
    "dancer",
    "doctor",
    "driver",
    "farmer",
    "guard",
    "judge",
    "lawyer",
    "nurse",
    "painter",
    "pilot",
    "sailor",
    "singer",
    "teacher",
]
_PREPOSITIONS = ("near", "behind", "beside", "in front of")
_KINDS = {
    "bird": "robin sparrow falcon pigeon parrot crow swan goose heron finch hawk penguin raven "
    "stork vulture pelican woodpecker canary magpie flamingo",
    "fish": "salmon trout tuna cod herring sardine carp catfish mackerel haddock halibut goldfish "
    "sturgeon swordfish minnow flounder piranha guppy barracuda marlin",
    "tree": "pine birch maple willow cedar spruce fir beech poplar sycamore redwood cypress larch "
    "sequoia hickory baobab yew linden hornbeam banyan",
    "flower": "rose tulip daisy lily daffodil sunflower poppy carnation peony marigold pansy "
    "petunia dahlia crocus hyacinth geranium buttercup begonia primrose zinnia",
    "fruit": "banana pear peach plum cherry mango grape lemon melon papaya pineapple strawberry "
    "raspberry fig guava nectarine tangerine pomegranate grapefruit blueberry",
    "tool": "hammer wrench screwdriver chisel saw drill shovel rake hoe mallet crowbar trowel "
    "hatchet spade sledgehammer hacksaw pickaxe scraper clamp spanner",
    "insect": "beetle wasp bee moth butterfly fly mosquito grasshopper termite cockroach dragonfly "
    "flea hornet locust ladybug cicada gnat weevil firefly mantis",
    "dog": "poodle beagle terrier bulldog collie spaniel greyhound dachshund pug labrador husky "
    "mastiff dalmatian chihuahua rottweiler corgi whippet bloodhound retriever schnauzer",
}
_SOLVED_KINDS = (
    "A waltz is a kind of dance.",
    "A canoe is a kind of boat.",
    "A fedora is a kind of hat.",
)
_NAMES = ["Anna", "Ben", "Carl", "Dora", "Emma", "Fred", "Gus", "Hugo", "Ida", "Jack", "Kim", "Leo"]
_MADE_UP = ["wug", "dax", "blick", "fep", "zorp", "tove", "glorp", "snib"]
_COLOURS = ["red", "blue", "green", "yellow", "black", "white", "brown", "pink"]

Pairs = Iterator[tuple[str, str]]


def _agreement(rng: random.Random) -> Pairs:
    """Asks for a verb in its subject's number, past a noun of either number."""

    def clause(subject: str, other: str, plural: bool, other_plural: bool, place: str) -> str:
        return f"The {subject}{'s' * plural} {place} the {other}{'s' * other_plural}"

    for index, nouns in enumerate(_distinct(rng, itertools.permutations(_NOUNS, 2))):
        spare = rng.sample([noun for noun in _NOUNS if noun not in nouns], 4)
        solved = [
            f"{clause(spare[0], spare[1], False, rng.random() < 0.5, 'near')} is here.",
            f"{clause(spare[2], spare[3], True, rng.random() < 0.5, 'near')} are here.",
        ]
        plural, other_plural = index % 2 == 1, index % 4 > 1
        asked = clause(nouns[0], nouns[1], plural, other_plural, rng.choice(_PREPOSITIONS))
        yield "\n".join([*rng.sample(solved, 2), asked]), "are" if plural else "is"


def _word_meaning(rng: random.Random) -> Pairs:
    """Asks for each word's kind once, so that a probe can't pass by remembering the word."""
    for kind, words in _KINDS.items():
        for word in words.split():
            yield "\n".join([*rng.sample(_SOLVED_KINDS, 3), f"A {word} is a kind of"]), kind


def _arithmetic(rng: random.Random) -> Pairs:
    pairs = list(itertools.product(range(15), repeat=2))
    for a, b in _distinct(rng, pairs):
        solved = rng.sample([pair for pair in pairs if sum(pair) != a + b], 3)
        yield "\n".join([*(f"{x} + {y} = {x + y}" for x, y in solved), f"{a} + {b} ="]), str(a + b)


def _deduction(rng: random.Random) -> Pairs:
    """Asks for a conclusion about made-up kinds, so that only the premises tell the answer."""

    def argument(name: str, kinds: list[str], colours: list[str]) -> tuple[str, str]:
        rules = " ".join(f"Every {k} is {c}." for k, c in zip(kinds, colours, strict=True))
        chosen = rng.randrange(2)
        return f"{rules} {name} is a {kinds[chosen]}. So {name} is", colours[chosen]

    for _ in range(_SIZE):
        names, kinds, colours = (rng.sample(words, 4) for words in (_NAMES, _MADE_UP, _COLOURS))
        solved = " ".join(argument(names[0], kinds[:2], colours[:2]))
        asked, answer = argument(names[1], kinds[2:], colours[2:])
        yield f"{solved}.\n{asked}", answer


def _distinct(rng: random.Random, cases: Iterable[Any]) -> list[Any]:
    listed = list(cases)
    return rng.sample(listed, min(_SIZE, len(listed)))


SETS: dict[str, Callable[[random.Random], Pairs]] = {
    "agreement": _agreement,
    "word_meaning": _word_meaning,
    "arithmetic": _arithmetic,
    "deduction": _deduction,
}


def diagnostic_problems(names: Sequence[str], seed: int = 0) -> list[Problem]:
    return [
        Problem(prompt, answer, name, f"Problem {number} of the {name} set")
        for name in dict.fromkeys(names)
        for number, (prompt, answer) in enumerate(SETS[name](random.Random(seed)), start=1)
    ]
