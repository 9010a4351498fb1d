import math
import pickle

import pytest
import torch
from analysis.tiny_lms import WIDTH, TinyLM, gpt2, pairs, quiet_trainer
from functional.scipy_pga import reference
from torch import nn
from torch.utils.data import DataLoader

from geomcallbacks import HeldOut, MeasurementWarning, SetupError, SubspacePGA, analyze
from geomcallbacks.engine.shared_pass import SharedPass
from geomcallbacks.functional.pga import readout_agreement
from geomcallbacks.functional.readout import random_subspaces
from geomcallbacks.measures import RowSample
from geomcallbacks.model.parallel.ranks import Ranks

pytestmark = pytest.mark.slow

DATA = pairs(40, 1)
TOKENS = DATA.tensors[0]


def held_out(**options):
    return HeldOut(DATA, **{"pool": "last", "batch_size": 16} | options)


def fit(model, callbacks, steps=4):
    trainer = quiet_trainer(max_steps=steps, callbacks=callbacks, limit_val_batches=0)
    trainer.fit(model, DataLoader(pairs(200, 0), 32, shuffle=True))
    return model


def expected_z(states, unembedding, k=19):
    bases = random_subspaces(WIDTH, k, 30)
    return reference(states[:, -1].detach(), unembedding.detach(), bases)["z"]


@pytest.mark.parametrize("tied", [False, True])
def test_a_fit_records_what_scipy_gives_for_each_layer(tied):
    callback = SubspacePGA(held_out(), every=2, subspaces=30, strict=True)
    model = fit(TinyLM(tied=tied), [callback])
    weight = model.embedding.weight if tied else model.head.weight
    for layer, states in enumerate(model.states(TOKENS)):
        expected = reference(
            states[:, -1].detach(), weight.detach(), random_subspaces(WIDTH, 19, 30)
        )
        expected |= {"layers": expected.pop("z"), "null": expected.pop("null_mean")}
        expected["detour"] = float(expected["layers"] < -2)
        for name, value in expected.items():
            steps, values = callback.history.series(f"pga_{name}/val/blocks.{layer}")
            assert steps == [0, 2, 4]
            assert values[-1] == pytest.approx(value, abs=1e-3)
        assert 0 < callback.history.last(f"isotropy/val/blocks.{layer}")[1] < 1
        assert callback.history.last(f"condition_number/val/blocks.{layer}")[1] > 1


def test_training_is_unchanged_even_with_a_head_that_iterates_when_read():
    def trained(callbacks):
        torch.manual_seed(0)
        model = TinyLM()
        nn.utils.parametrizations.spectral_norm(model.head)
        return fit(model, callbacks).state_dict()

    plain, measured = (
        trained([]),
        trained([SubspacePGA(held_out(), every=1, subspaces=5, strict=True)]),
    )
    assert all(torch.equal(plain[name], measured[name]) for name in plain)


def test_the_null_is_the_same_for_all_layers_and_steps():
    model = TinyLM()
    for parameter in model.blocks[1].down.parameters():
        nn.init.zeros_(parameter)
    callback = SubspacePGA(held_out(), subspaces=30)
    history = analyze({0: model, 1: model}, callback)
    values = [v for layer in (0, 1) for v in history.series(f"pga_null/val/blocks.{layer}")[1]]
    assert values == [values[0]] * 4


def test_an_adapter_on_a_hugging_face_head_is_part_of_the_unembedding():
    peft = pytest.importorskip("peft")
    base = gpt2()
    base.lm_head.weight = nn.Parameter(base.lm_head.weight.detach().clone())
    base.config.tie_word_embeddings = False
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    history = analyze(model, SubspacePGA(HeldOut({"input_ids": TOKENS}), subspaces=30))
    merged = model.merge_and_unload()
    states = merged(TOKENS, output_hidden_states=True).hidden_states[1]
    [value] = history.series("pga_layers/val/base_model.model.transformer.h.0")[1]
    assert value == pytest.approx(expected_z(states, merged.lm_head.weight), abs=0.01)


def test_a_named_unembedding_and_k_are_used():
    model = TinyLM()
    for name in ("embedding", "embedding.weight"):
        history = analyze(model, SubspacePGA(held_out(), unembedding=name, k=5, subspaces=30))
        expected = expected_z(model.states(TOKENS)[1], model.embedding.weight, k=5)
        assert history.last("pga_layers/val/blocks.1")[1] == pytest.approx(expected, abs=1e-3)


def test_a_classifier_is_measured_where_its_width_fits_the_head():
    model = nn.Sequential(
        nn.Linear(6, 30), nn.ReLU(), nn.Linear(30, 12), nn.ReLU(), nn.Linear(12, 4)
    )
    history = analyze(model, SubspacePGA(HeldOut(torch.randn(40, 6)), subspaces=30))
    assert [key for key in history.keys() if "pga_layers" in key] == ["pga_layers/val/4.input"]  # noqa: SIM118
    assert math.isfinite(history.last("pga_layers/val/4.input")[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 24}, "from 1 to 20"),
        ({"k": 0}, "k must be a positive integer"),
        ({"remove_components": 23}, "smaller remove_components"),
        ({"layers": "blocks.0.up"}, "48 features, but head reads 24"),
        ({"unembedding": "haed"}, "Did you mean 'head'"),
        ({"unembedding": "head.bias"}, "no .vocabulary, width. matrix"),
    ],
)
def test_mistakes_are_named_before_training(options, message):
    with pytest.raises(SetupError, match=message):
        fit(TinyLM(), [SubspacePGA(held_out(), **options)])


def test_a_linear_inside_a_block_is_not_taken_for_a_head():
    spec = held_out(forward=lambda module, batch: module.states(batch[0])[-1], targets=False)
    with pytest.raises(SetupError, match="Found no head"):
        analyze(TinyLM(), SubspacePGA(spec))


def test_a_zero_head_leaves_a_gap_until_it_has_learned():
    model, callback = TinyLM(), SubspacePGA(held_out(), every=4, subspaces=30, k=4)
    nn.init.zeros_(model.head.weight)
    with pytest.warns(MeasurementWarning, match="rank 0"):
        fit(model, [callback])
    assert callback.history.series("pga_layers/val/blocks.0")[0] == [4]


class OneOfSeveral(Ranks):
    """Ranks that run one after another, the first one last."""

    def __init__(self, rank, size, sent):
        super().__init__(rank, size)
        self.sent = sent

    def gather(self, value):
        self.sent[self.rank] = pickle.loads(pickle.dumps(value))
        return [self.sent[rank] for rank in range(self.size)] if self.is_first else []


def test_the_capped_sample_is_the_same_at_any_world_size():
    callback = SubspacePGA(held_out(pool="tokens", batch_size=4), max_rows=30, subspaces=5)
    model = fit(TinyLM(), [callback], steps=1)
    bound = callback.bound.model
    site, samples = bound.layers.headline(None), []
    for size in (1, 2, 3, 11):
        sent = {}
        for rank in reversed(range(size)):
            shared = SharedPass(bound, bound.groups["val"], 0)
            callback.bound.collect(shared)
            shared.run(OneOfSeveral(rank, size, sent))
        samples.append(shared.result(RowSample, site, 30).rows())
    assert all(torch.equal(sample, samples[0]) for sample in samples)
    distances = torch.cdist(samples[0], model.states(TOKENS)[-1].flatten(0, 1)).min(1)
    assert samples[0].shape == (30, WIDTH)
    assert distances.values.max() < 0.01
    assert distances.indices.max() > 200  # not just the first rows


def test_agreement_compares_each_model_with_the_one_before():
    first, second = TinyLM(), TinyLM(width=32)
    history = analyze([first, second], SubspacePGA(held_out(), agreement=True, subspaces=5, k=6))
    sides = [(m.states(TOKENS)[0][:, -1], m.head.weight) for m in (second, first)]
    for where, value in vars(readout_agreement(*sides[0], *sides[1], k=6)).items():
        steps, values = history.series(f"pga_agreement_{where}/val/blocks.0")
        assert (steps, values) == ([1], [pytest.approx(value, abs=1e-4)])
