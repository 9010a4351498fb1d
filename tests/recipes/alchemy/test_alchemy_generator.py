import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from geomrecipes.alchemy import Alchemy, chemistry, events
from geomrecipes.alchemy.encodings import COMPACT_VOCABULARY, PAPER_VOCABULARY, encode
from geomrecipes.alchemy.episodes import HOPS, Task
from tests.recipes.alchemy import alchemy_solver as solver

TASKS = [Task("withheld"), *(Task(n, h) for n in ("composition", "decomposition") for h in HOPS)]
every_task = pytest.mark.parametrize("task", TASKS, ids=lambda task: f"{task.name}-{task.hops}")


def spell(stone):
    values = np.unravel_index(int(stone), chemistry.STONE_SHAPE)
    return tuple(words[value] for words, value in zip(chemistry.FEATURES, values, strict=True))


def read(batch, row, encoding):
    """An episode's support and first query, from its tokens alone."""
    support, query = batch["support"][row].tolist(), batch["queries"][row, 0].tolist()
    if encoding == "paper":
        return solver.read_paper([PAPER_VOCABULARY[t] for item in [*support, query] for t in item])
    *items, asked = (
        solver.read_compact({COMPACT_VOCABULARY[t] for t in item}) for item in [*support, query]
    )
    assert asked[2] == ()
    return items, asked[:2]


def sample(task, encoding, episodes=6, queries=1):
    rng = np.random.default_rng(task.hops)
    return encode(task.episodes(rng.choice(1536, episodes), queries, rng), encoding)


def test_there_are_1536_chemistries_32_stone_sets_and_80_stones():
    everything = np.arange(chemistry.CHEMISTRIES)
    shown = Task("composition").episodes(everything, 1, np.random.default_rng(0)).support
    stones = [spell(stone) for stone in range(chemistry.CLASSES)]
    made = {
        frozenset(((stones[a], chemistry.POTIONS[p]), stones[b]) for a, [p], b in zip(*row))  # noqa: B905
        for row in zip(shown.before, shown.potions, shown.after, strict=True)
    }
    assert len(made) == 1536
    assert made == {frozenset(moves.items()) for moves in solver.chemistries()}
    assert len({frozenset(row) for row in shown.before.tolist()}) == 32
    assert (len(np.unique(shown.before)), chemistry.CLASSES) == (80, 108)


def test_no_chemistry_is_in_both_splits():
    recipe = Alchemy("composition", batch_size=512, seed=1)
    assert (len(recipe.seen), len(recipe.unseen)) == (1382, 154)
    assert sorted([*recipe.seen, *recipe.unseen]) == list(range(1536))

    def shown_in(batch):
        return {frozenset(map(tuple, support)) for support in batch["support"].tolist()}

    held_out = shown_in(recipe.held_out.data)
    trained = set().union(
        *(shown_in(recipe.make_batch(np.random.default_rng(n))) for n in range(8))
    )
    assert len(held_out) == 154 and len(trained) > 1250
    assert not held_out & trained


@every_task
@pytest.mark.parametrize("encoding", ["paper", "compact"])
def test_the_tokens_determine_the_answer_and_it_is_the_label(task, encoding):
    batch = sample(task, encoding)
    for row in range(6):
        support, (start, potions) = read(batch, row, encoding)
        paths = [solver.visits(moves, start, potions) for moves in solver.consistent(support)]
        paths = [
            path for path in paths if None not in path
        ]  # only potions that move a stone appear
        assert {path[-1] for path in paths} == {spell(batch["labels"][row, 0])}
        assert all(len(set(path)) == len(path) for path in paths)
        assert len(set(support)) == len(support)
        if task.name == "withheld":
            [pair] = [pair for pair in solver.PAIRS if potions[0] in pair]
            assert not {shown for _, (shown,), _ in support} & set(pair)


def test_episodes_have_the_papers_lengths():
    batches = [sample(task, "paper", episodes=1) for task in TASKS]
    assert [len(b["support"][0]) for b in batches] == [16, 24, 24, 24, 24, 48, 96, 144, 240]
    lengths = [b["support"].numel() + b["queries"].numel() for b in batches]
    assert lengths == [181, 270, 271, 272, 273, 581, 1253, 2021, 3605]


@every_task
def test_events_are_the_sets_that_the_solver_finds(task):
    batch = sample(task, "paper", episodes=1)
    support, (start, potions) = read(batch, 0, "paper")
    [moves] = [
        m for m in solver.consistent(support) if None not in solver.visits(m, start, potions)
    ]
    guesses = one_hot(torch.arange(108)).float()[:, None]

    def where(predicate):
        return {spell(stone) for stone in predicate(guesses, batch).flatten().nonzero()}

    stones = set(moves.values())
    neighbours = {after for (before, _), after in moves.items() if before == start}
    paths = [[start]]
    for _ in potions:
        paths = [[*p, to] for p in paths for (at, _), to in moves.items() if at == p[-1]]
    reachable = {path[-1] for path in paths if len(set(path)) == len(path)}
    outputs = {after for (_, potion), after in moves.items() if potion == potions[0]}
    level = list(solver.REWARDS.values()).index
    assert where(events.in_chemistry) == stones
    assert where(events.plausible) == (reachable if task.name == "composition" else outputs)
    assert where(events.exact) == {solver.visits(moves, start, potions)[-1]}
    assert where(events.adjacent_on_cube) == neighbours
    assert where(events.adjacent_in_reward) == {
        stone for stone in stones if abs(level(stone[3]) - level(start[3])) == 1
    }


def test_accuracy_without_transitions_is_the_closed_form():
    found = [task.accuracy_without_transitions() for task in TASKS]
    assert found == pytest.approx([1 / 3, 1 / 3, 2 / 3, 1 / 3, 7 / 15, *[1 / 3] * 4])


def test_queries_are_distinct_and_the_support_is_shuffled():
    rng = np.random.default_rng(0)
    batch = encode(Task("withheld").episodes(np.zeros(50, dtype=int), 8, rng), "compact")
    assert all(len(set(starts)) == 8 for starts in batch["starts"].tolist())
    assert len(batch["support"].unique(dim=0)) == 50
    assert len({frozenset(map(tuple, items)) for items in batch["support"].tolist()}) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "brewing"}, "task must be one of"),
        ({"hops": 6}, "hops must be"),
        ({"encoding": "morse"}, "encoding must be"),
        ({"encoding": "paper"}, "Set queries to 1"),
        ({"queries": 9}, "1 to 8 queries"),
        ({"held_out": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        Alchemy(**arguments)
