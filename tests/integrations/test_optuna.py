import math

import optuna
import pytest
from kit import fit
from optuna.trial import TrialState

from geomcallbacks import PhaseDetector, TaskAccuracy
from geomcallbacks.integrations.optuna import ForecastPruner

optuna.logging.set_verbosity(optuna.logging.WARNING)


def rising(ceiling, pace=5):
    return [ceiling * (1 - math.exp(-step / pace)) for step in range(1, 51)]


def sweep(curves, direction="maximize", result=lambda curve: curve[-1], **options):
    """The last step of each trial."""

    def objective(trial):
        for step, value in enumerate(curves[trial.number], 1):
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return result(curves[trial.number])

    study = optuna.create_study(direction=direction, pruner=ForecastPruner(50, **options))
    study.optimize(objective, len(curves))
    return [trial.last_step for trial in study.trials]


@pytest.mark.parametrize(
    ("direction", "metric"),
    [("maximize", lambda v: v), ("maximize", lambda v: 100 * v), ("minimize", lambda v: 2 - 2 * v)],
)
def test_it_prunes_what_levels_off_below_the_best_and_keeps_a_slower_winner(direction, metric):
    curves = [rising(0.7), rising(0.3, 2), rising(0.9, 9), rising(0.7)]
    first, poor, winner, outdone = sweep([list(map(metric, c)) for c in curves], direction)
    assert first == winner == 50 and poor < 12 and outdone < 25


@pytest.mark.filterwarnings("ignore")
def test_a_leader_that_breaks_a_constraint_sets_no_bar():
    def objective(trial):
        for step, value in enumerate(rising([0.95, 0.6, 0.75, 0.2][trial.number]), 1):
            trial.report(value, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    sampler = optuna.samplers.TPESampler(constraints_func=lambda trial: [0.5 - trial.number])
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=ForecastPruner(50))
    study.optimize(objective, 4)
    assert [trial.state.name for trial in study.trials] == [*["COMPLETE"] * 3, "PRUNED"]
    assert study.best_trial.number == 2


def test_an_objective_in_another_unit_does_not_mislead_it():
    curves = [rising(0.7), rising(0.3, 2), rising(0.9, 9)]
    assert sweep(curves, result=lambda curve: 1000 + curve[-1]) == sweep(curves)


def test_nan_is_pruned_but_nothing_before_the_startup_and_warmup():
    curves = [rising(0.9), [0.1, math.nan, 0.1], rising(0.1)]
    assert sweep(curves)[1] == 2
    assert sweep(curves, n_startup_trials=2)[1] == 3
    assert sweep(curves, n_warmup_steps=30)[2] == 30


@pytest.mark.parametrize(
    "options", [{"horizon": 0}, {"horizon": None}, {"horizon": 9, "ratio": 20}]
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match="must be"):
        ForecastPruner(**options)


def test_trial_pruned_in_on_event_ends_the_trial():
    def prune(event):
        raise optuna.TrialPruned

    detector = PhaseDetector(signal=None, target=0.1, on_event=prune)
    study = optuna.create_study()
    study.optimize(lambda _: fit([TaskAccuracy(every=1), detector]).global_step, 1)
    assert study.trials[0].state == TrialState.PRUNED
    assert detector.history.last_step("heldout_accuracy/val") == detector.events[0].detected_at < 8
