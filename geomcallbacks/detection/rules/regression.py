"""``regressed``: a score that has lost much of what it had gained."""

from collections.abc import Iterator

from geomcallbacks.history import Event

from ..kinds import EventKind, Readings, Rule
from ..settings import BEHAVIOR, LOSS
from ..trackers.scores import CLEAR, Scores, change_since, is_memorising

_MEANING = "The behaviour has lost much of what it had gained."
_LOST, _LOST_AT_ONCE = 1 / 4, 2 / 3  # of the gain


class Regression(Rule):
    """Reports a loss of skill that lasts for two readings, or that is nearly complete."""

    kinds = (EventKind("regressed", BEHAVIOR, _MEANING, ("v", "#d55e00"), "▼", is_problem=True),)

    def add(self, now: Readings) -> Iterator[Event]:
        for group, known in () if self.run.has("diverged") else now.by_group.items():
            scores = self.run.scores[group]
            role = _telling_role(scores)
            if role in known and (event := self._judge(group, role, scores, now.step)):
                yield self.run.report(event)

    def _judge(self, group: str, role: str, scores: Scores, step: int) -> Event | None:
        run, is_share = self.run, role == BEHAVIOR and scores.is_share
        curve = scores.behavior if role == BEHAVIOR else scores.loss
        gain = scores.skill if is_share else curve.gain
        least = CLEAR if is_share else 2 * CLEAR * abs(curve.best.value)
        margin = max(_LOST * gain, least)
        if not curve.below_best(margin / 2):
            run.clear("regressed", group)
        if gain <= least or run.has("regressed", group) or not (fallen := curve.below_best(margin)):
            return None
        is_clear = is_share and curve.below_best(max(_LOST_AT_ONCE * gain, 3 * least))
        if not (is_clear or self._has_lasted(len(fallen), step)):
            return None
        jump = run.after_jump(curve.points[-len(fallen) - 1].step)
        training = change_since(run.training_losses, curve.best.step)
        is_overfitting = run.has("overfitting", group) or is_memorising(fallen, training)
        if is_overfitting and not (is_share or jump):
            return None
        name = run.plan.wirings[group].keys[role] if role == BEHAVIOR else "the held-out loss"
        text = f"{name.removesuffix(f'/{group}')} went {curve.describe_change()}"
        if probe := scores.probe_ahead:
            text += f", although a linear probe still gets {probe:.3g} from the features"
        advice = jump or self._advice(group, training, fallen[0].step)
        return Event("regressed", group, fallen[0].step, step, f"{text}. {advice}")

    def _has_lasted(self, readings: int, step: int) -> bool:
        return self.run.is_settled(step) and (readings > 1 or step == self.run.horizon)

    def _advice(self, group: str, training: tuple[float, float] | None, since: int) -> str:
        if self.run.has("overfitting", group):
            return "That follows from the overfitting"
        task = self.run.scores[group].behavior
        came_with_it = bool(task.points) and task.gain < CLEAR
        if training[1] <= training[0] if training else came_with_it:
            return (
                "Training is likely making the model forget this task. Mix its examples into the "
                "training data, or lower the learning rate"
            )
        return (
            "The training data or the learning rate has likely changed. Look at both shortly "
            f"before step {since}"
        )


def _telling_role(scores: Scores) -> str:
    """An accuracy that has gained little has little to lose, so the loss then tells more."""
    has_much = scores.skill > 2 * CLEAR or (scores.behavior.points and not scores.is_share)
    return BEHAVIOR if has_much or not scores.loss.points else LOSS
