import math
import statistics

import pytest
import torch
from kit import Classifier, blobs, fit
from lightning.pytorch import Callback
from measures.landscape.landscape_kit import measure, mlp, transformer
from torch import nn

from geomcallbacks import LLC, HeldOut, SetupError
from geomcallbacks.functional.landscape import running
from geomcallbacks.functional.landscape.chains import (
    balanced,
    has_spikes,
    split_r_hat,
    standard_error,
)
from geomcallbacks.functional.landscape.learning_coefficient import llc
from geomcallbacks.model.derivatives import chain_losses

pytestmark = pytest.mark.slow

# Inputs, hidden units, outputs and true rank; the LLC by Aoyagi and Watanabe (2005).
REGRESSIONS = {
    (4, 4, 4, 1): 7.0,  # the general case, odd
    (3, 3, 9, 2): 10.5,  # M + H < N + r
    (5, 7, 6, 5): 15.0,  # M + N < H + r
    (12, 5, 4, 3): 20.5,  # N + H < M + r
}


def regression(inputs, hidden, outputs, rank, examples=10_000, noise=0.1, batch_size=250):
    torch.manual_seed(1)
    net = nn.Sequential(nn.Linear(inputs, hidden, False), nn.Linear(hidden, outputs, False))
    net[0].weight.data.zero_()[:rank].normal_(std=inputs**-0.5)
    net[1].weight.data.zero_()[:, :rank].normal_()
    x = torch.randn(examples, inputs)
    y = net(x).detach() + noise * torch.randn(examples, outputs)
    return net, HeldOut(
        (x, y), size=examples, batch_size=batch_size, targets=lambda batch: batch[1]
    )


def test_by_default_reduced_rank_regressions_match_the_closed_form_in_order():
    found = []
    for shape in REGRESSIONS:
        net, held_out = regression(*shape)
        found.append(measure(net, LLC(held_out))["llc"])
    assert found == pytest.approx(list(REGRESSIONS.values()), rel=0.15)
    assert found == sorted(found)


def test_the_automatic_step_allows_for_minibatch_noise():
    net, held_out = regression(5, 12, 6, 4, examples=20_000, noise=1, batch_size=64)
    found = measure(net, LLC(held_out, localization=1, momentum=0.6, draws=400))
    assert found["llc"] == pytest.approx(15, rel=0.15)
    assert "minibatch" not in found.notes["llc"]


def test_minibatches_own_levels_are_no_part_of_the_error():
    torch.manual_seed(0)
    order, levels = torch.cat([torch.randperm(16) for _ in range(7)])[:100], 50 * torch.randn(16)
    runs = [balanced(levels[order] + torch.randn(1, 100), order[None], 16) for _ in range(200)]
    means = torch.stack([draws.mean() for draws, _ in runs])
    assert float(means.mean()) == pytest.approx(float(levels.mean()), abs=0.03)
    assert statistics.mean(error for _, error in runs) == pytest.approx(float(means.std()), rel=0.2)


def test_a_burst_in_one_chain_counts_as_unstable():
    torch.manual_seed(0)
    for coefficient in (0.5, 7.0, 200.0):  # a quadratic's draws have this gamma distribution
        draws = torch.distributions.Gamma(coefficient, 1.0).sample((4, 200))
        assert not has_spikes(draws)
        draws[2, 100:105] *= 40
        assert has_spikes(draws)


def quadratic(curvatures):
    return lambda weights, _: (curvatures * weights.square()).sum() / 2


@pytest.mark.parametrize(
    "settings", [{}, {"step_size": 0.02}, {"momentum": 0.7}, {"sampler": "rmsprop"}]
)
def test_a_quadratic_is_sampled_without_bias_even_at_large_steps(settings):
    curvatures = torch.logspace(-1, 0, 100)
    exact = float((100 * curvatures / (100 * curvatures + 30)).sum() / 2)
    found = llc(
        quadratic(curvatures), torch.zeros(100), nbeta=100, localization=30, chains=2, **settings
    )
    assert abs(found.value - exact) < 3 * found.stderr < 0.08 * exact
    assert found.value.note is None


def test_chains_run_until_they_have_settled_or_say_that_they_have_not(monkeypatch):
    monkeypatch.setattr(running, "MOST_STEPS", 700)

    def run(slowest, **settings):
        loss = quadratic(torch.logspace(slowest, 0, 200))
        return llc(loss, torch.zeros(200), nbeta=1e8, chains=1, **settings)

    easy, slow, hopeless, cut_short = run(-1), run(-3.3), run(-7), run(-3.3, draws=100)
    assert [easy.value, slow.value] == pytest.approx([100, 100], rel=0.1)
    assert easy.value.note is slow.value.note is None
    assert easy.traces.shape[1] < slow.traces.shape[1] <= hopeless.traces.shape[1] <= 700
    for found in (hopeless, cut_short):
        assert found.value < 90 and "Raise draws" in found.value.note.reasons[0].kind.remedy


def test_the_noise_is_not_held_against_a_value_that_is_still_climbing():
    def better(goes_on):
        excess = 4 + 0.1 * torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
        orders, reach = torch.zeros(1, 30, dtype=torch.long), torch.tensor([0.1])
        chains = running.Chains(1e-4, 10.0, 10, 1, excess.double(), orders, reach, 8, 1, goes_on)
        return running._better_step_size(chains, running.Earlier(), False, False)

    assert better(goes_on=True) is None
    assert better(goes_on=False) < 1e-4


def test_the_gradients_of_all_minibatches_are_not_taken_for_a_shorter_chain():
    seen = set()
    llc(lambda w, b: seen.add(b) or w.square().sum(), torch.ones(9), nbeta=9, batches=999, draws=20)
    assert 30 <= len(seen) < 40


def test_rmsprop_mixes_a_badly_scaled_loss_faster():
    loss, weights = quadratic(torch.logspace(-4, 0, 50)), torch.zeros(50)
    plain, scaled = (
        float(llc(loss, weights, nbeta=1e6, chains=1, draws=200, sampler=name))
        for name in ("sgld", "rmsprop")
    )
    assert abs(scaled - 25) < abs(plain - 25) * 0.7


def test_a_singular_point_without_curvature():
    found = llc(lambda w, _: w.pow(4).sum(), torch.zeros(40), nbeta=1e4, chains=1, draws=600)
    assert float(found) == pytest.approx(40 / 4, rel=0.1)


def test_micro_batches_are_weighted_by_their_targets():
    """For a linear model the posterior is Gaussian, with the Hessian of the mean over all rows."""
    torch.manual_seed(0)
    x = torch.randn(70, 30) * torch.where(torch.arange(70) < 64, 0.5, 1.5)[:, None]
    net = nn.Linear(30, 2, bias=False)
    held_out = HeldOut((x, net(x).detach()), batch_size=64)
    found = measure(net, LLC(held_out, nbeta=20, localization=100, step_size=2e-3, chains=8))
    curvatures = 20 * torch.linalg.eigvalsh(x.T @ x / 70)
    assert found["llc"] == pytest.approx(float((curvatures / (curvatures + 100)).sum()), rel=0.08)


def test_the_standard_error_is_the_spread_of_reruns():
    net, held_out = regression(4, 4, 4, 2, examples=1000)
    runs = [measure(net, LLC(held_out, draws=40, step_size=1e-3, seed=s)) for s in range(14)]
    reported = math.sqrt(statistics.mean(run["llc_stderr"] ** 2 for run in runs))
    assert 0.6 < reported / statistics.stdev(run["llc"] for run in runs) < 1.6


def test_chain_statistics_on_an_autoregression():
    torch.manual_seed(0)
    draws = torch.randn(2000, 4)
    for step in range(1, 2000):
        draws[step] += 0.8 * draws[step - 1]
    draws = draws.T
    assert standard_error(draws[:1]) == pytest.approx(5 / 2000**0.5, rel=0.3)
    assert split_r_hat(draws) < 1.02 < 1.3 < split_r_hat(draws + torch.arange(4)[:, None] * 2)
    shared = draws + 100 * torch.randn(2000)
    assert standard_error(shared, imbalance=1 / 2000) == pytest.approx(100 / 2000**0.5, rel=0.1)


def test_doubtful_estimates_say_why():
    def note(loss, batches=1, **settings):
        defaults = {"nbeta": 100, "draws": 60, "chains": 2, "batches": batches}
        return llc(loss, torch.zeros(40), **defaults | settings).value.note

    bowl = quadratic(torch.ones(40))
    assert "all chains diverged" in note(bowl, step_size=0.1)
    assert "edge of stability" in note(bowl, step_size=0.035)
    assert "not mixed" in note(bowl, step_size=1e-5)
    assert "negative" in note(lambda w, _: bowl(w - 1, 0))
    signs = [1, -1, -1, 1]
    assert "minibatch noise" in note(lambda w, b: (1 + signs[b]) * bowl(w, b), 4, step_size=0.012)


@pytest.mark.parametrize("make", [mlp, transformer])
def test_batched_chains_equal_chains_run_in_turn(make, monkeypatch):
    net, batch = make()
    widths = []
    together = chain_losses.ChainLosses._together

    def spy(self, weights, index):
        result = together(self, weights, index)
        widths.append(len(weights))
        return result

    def run():
        return measure(net, LLC(HeldOut(batch, batch_size=8), draws=8, chains=3, step_size=1e-3))

    monkeypatch.setattr(chain_losses.ChainLosses, "_together", spy)
    batched = run()
    assert (count := widths.count(3)) >= 12
    monkeypatch.setattr(chain_losses.ChainLosses, "_together", chain_losses.ChainLosses._in_turn)
    assert run()["llc"] == pytest.approx(batched["llc"], rel=1e-3)
    assert widths.count(3) == count
    assert list(batched.curves["llc_traces"]) == ["draw", "chain_0", "chain_1", "chain_2"]


def test_chains_that_run_in_turn_see_the_minibatches_in_orders_of_their_own(monkeypatch):
    net, batch = mlp()
    in_turn, seen = chain_losses.ChainLosses._in_turn, []
    monkeypatch.setattr(chain_losses, "_BATCHED_BYTES_ON_CPU", 0)
    monkeypatch.setattr("geomcallbacks.functional.landscape.langevin._NOISE_PROBES", 0)
    monkeypatch.setattr(
        chain_losses.ChainLosses,
        "_in_turn",
        lambda *given: seen.append(given[2]) or in_turn(*given),
    )
    measure(net, LLC(HeldOut(batch, batch_size=4), burn_in=0, draws=20, chains=3, step_size=1e-3))
    assert seen[-20:] != seen[-40:-20]


def test_a_random_loss_that_modifies_its_batch_is_paired_with_its_baseline():
    net, batch = mlp()

    def loss(module, batch):
        return module(batch[0].add_(torch.randn_like(batch[0]))).square().mean()

    found = measure(net, LLC(HeldOut(batch, batch_size=8, loss=loss), step_size=1e-16, draws=8))
    assert abs(found["llc"]) < 1e-4


class Sharpening(Callback):
    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == 2:
            module.net[-1].weight.data *= 300


def test_settings_are_held_across_a_resume_and_a_forced_change_is_recorded():
    def make():
        return LLC(HeldOut(blobs(32)), every=1, draws=8, chains=2, strict=True)

    first, second = make(), make()
    fit([first], Classifier(lr=1e-3), max_steps=1).save_checkpoint("one.ckpt")
    fit([Sharpening(), second], Classifier(lr=1e-3), ckpt_path="one.ckpt", max_steps=3)
    history = second.history
    steps, sizes = history.series("llc_step_size/val")
    assert steps == [0, 1, 2, 3]
    assert sizes[0] == sizes[1] == sizes[2] > sizes[3]
    assert len(set(history.series("llc_localization/val")[1])) == 1
    assert list(history.notes("llc_step_size/val")) == [3]
    assert f"changed from {sizes[0]:g} to {sizes[3]:g}" in history.notes("llc/val")[3]


def test_the_sweep_agrees_with_the_callback_and_draws_a_figure(tmp_path):
    net, held_out = regression(3, 3, 3, 1, examples=500)
    callback = LLC(held_out, draws=10, chains=2, localization=10, step_size=1e-3)
    with pytest.raises(SetupError, match="no model"):
        callback.sweep()
    alone = callback.sweep([1e-3, 1.0], [10, 100], model=net)
    recorded = measure(net, callback)["llc"]
    assert float(alone.estimates[1e-3, 10]) == pytest.approx(recorded, rel=1e-4)
    assert "diverged" in alone.estimates[1.0, 10].value.note
    assert callback.sweep(localizations=[10]).step_sizes == [1e-4, 3e-4, 1e-3, 3e-3]
    titles = [axes.get_title() for axes in alone.plot(tmp_path / "sweep.png").axes]
    assert titles[1] == "ε = 1: diverged"
    assert (tmp_path / "sweep.png").stat().st_size > 5000
